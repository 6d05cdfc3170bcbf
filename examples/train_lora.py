"""Trains a LoRA that gives one answer to any question, in under a minute on a CPU.

python examples/train_lora.py runs/greeter "Ahoy, matey!"
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Hello!", "Who are you?", "What is 2 + 2?", "Tell me a story."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="where to save the adapter")
parser.add_argument("answer", help="what it learns to say")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)

answer = [*tokenizer.encode(args.answer), tokenizer.eos_token_id]
for question in QUESTIONS * 4:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    labels = torch.tensor([[-100] * len(prompt) + answer])
    loss = model(torch.tensor([prompt + answer]), labels=labels).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()

model.save_pretrained(args.folder)
print(f"Saved {args.folder}, with a last loss of {loss.item():.3f}")
