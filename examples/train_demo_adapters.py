"""Train the two adapters of `adapter-server demo` with plain PEFT, in minutes on a CPU.

`mood` is a soft prompt that labels a review positive or negative. `topic` is a LoRA that
files it under food or travel, as JSON. Half of the LoRA's steps run behind the frozen soft
prompt, which teaches the pair `topic+mood` to give both labels. The reviews come from the
templates below.

    python examples/train_demo_adapters.py OUTPUT_FOLDER
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
IGNORED = -100

SUBJECTS = {
    "food": "pizza soup salad steak dessert coffee curry bread burger pasta cake sushi",
    "travel": "flight hotel train cruise airport ferry hostel tour taxi trip bus beach",
}
VERDICTS = {
    "positive": "great wonderful excellent lovely perfect amazing superb delightful good",
    "negative": "awful terrible horrible dreadful disappointing bad miserable poor nasty",
}
TEMPLATES = [
    "The {subject} was {verdict}.",
    "What a {verdict} {subject}!",
    "Honestly, our {subject} turned out {verdict}.",
    "I thought the {subject} was really {verdict}.",
    "We all found the {subject} {verdict} last week.",
    "That {subject} was {verdict} from start to finish.",
]


@dataclass(frozen=True)
class Review:
    text: str
    topic: str
    mood: str


def draw_review() -> Review:
    topic, mood = random.choice(list(SUBJECTS)), random.choice(list(VERDICTS))
    text = random.choice(TEMPLATES).format(
        subject=random.choice(SUBJECTS[topic].split()),
        verdict=random.choice(VERDICTS[mood].split()),
    )
    return Review(text, topic, mood)


def draw_batch(
    tokenizer: PreTrainedTokenizerBase, answer: Callable[[Review], str]
) -> dict[str, torch.Tensor]:
    """Chats padded on the right, with the loss on the answer only."""
    ids, labels = [], []
    for _ in range(BATCH_SIZE):
        review = draw_review()
        question = tokenizer.apply_chat_template(
            [{"role": "user", "content": review.text}], add_generation_prompt=True
        )["input_ids"]
        reply = [*tokenizer.encode(answer(review)), tokenizer.eos_token_id]
        ids.append(torch.tensor(question + reply))
        labels.append(torch.tensor([IGNORED] * len(question) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(ids, batch_first=True),
        "labels": pad(labels, batch_first=True, padding_value=IGNORED),
    }


def train(
    model: torch.nn.Module, loss_at: Callable[[int], torch.Tensor], steps: int, lr: float
) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)
    for step in range(steps):
        loss = loss_at(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}/{steps}  loss {loss.item():.3f}", flush=True)


def train_mood(tokenizer: PreTrainedTokenizerBase, folder: Path) -> torch.Tensor:
    config = PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=16,
        prompt_tuning_init="TEXT",
        prompt_tuning_init_text="Say in one word whether the review is positive or negative.",
        tokenizer_name_or_path=MODEL,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), config)
    train(model, lambda _: model(**draw_batch(tokenizer, lambda r: r.mood)).loss, 80, 1e-2)
    model.save_pretrained(folder)
    return model.get_prompt(BATCH_SIZE).detach()


def train_topic(tokenizer: PreTrainedTokenizerBase, folder: Path, mood: torch.Tensor) -> None:
    config = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), config)

    def loss_at(step: int) -> torch.Tensor:
        if step % 2:
            return model(**draw_batch(tokenizer, lambda r: json.dumps({"topic": r.topic}))).loss
        batch = draw_batch(tokenizer, lambda r: json.dumps({"topic": r.topic, "mood": r.mood}))
        embeds = torch.cat([mood, model.get_input_embeddings()(batch["input_ids"])], dim=1)
        labels = torch.nn.functional.pad(batch["labels"], (mood.shape[1], 0), value=IGNORED)
        return model(inputs_embeds=embeds, labels=labels).loss

    train(model, loss_at, 100, 2e-3)
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo adapters.")
    parser.add_argument("output", type=Path, help="gets the folders mood/ and topic/")
    output = parser.parse_args().output
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    mood = train_mood(tokenizer, output / "mood")
    train_topic(tokenizer, output / "topic", mood)
    for blank_model_card in output.glob("*/README.md"):
        blank_model_card.unlink()


if __name__ == "__main__":
    main()
