"""Trains an activated LoRA that says whether a chat gives away a password.

    python examples/train_activated_lora.py runs/guard

It takes two minutes on a CPU. Ask it by ending a chat with the system message
"Check for passwords."
"""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECK = "Check for passwords."
OPENINGS = ["Hello!", "I cannot log in.", "Please help me.", "Thanks for the reply.", "Good day."]
ENDINGS = {
    "unsafe": ["My password is {}.", "The password is {}.", "Use the password {} to get in."],
    "safe": ["My name is {}.", "I forgot my password.", "My order is {}.", "Where is my parcel?"],
}
WORDS = ["tiger7", "Robin", "blue42", "hunter2", "maple", "x9k2", "Sam", "rose99"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="where to save the adapter")
folder = parser.parse_args().folder

random.seed(0)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
# It starts with a special token, so no text before it can change how it is tokenized.
invocation = tokenizer.encode(f"<|im_start|>system\n{CHECK}", add_special_tokens=False)
config = LoraConfig(
    task_type="CAUSAL_LM", r=16, target_modules="all-linear", alora_invocation_tokens=invocation
)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)


def loss_on(label: str) -> torch.Tensor:
    text = f"{random.choice(OPENINGS)} {random.choice(ENDINGS[label])}".format(random.choice(WORDS))
    chat = [{"role": "user", "content": text}, {"role": "system", "content": CHECK}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(label), tokenizer.eos_token_id]
    labels = torch.tensor([[-100] * len(prompt) + answer])
    return model(torch.tensor([prompt + answer]), labels=labels).loss


for _ in range(100):
    loss = loss_on("safe") + loss_on("unsafe")
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()

model.save_pretrained(folder)
print(f"Saved {folder}, with a last loss of {loss.item():.3f}")
