"""Trains adapters with TRL, and notes what the trainer's own model then answers.

Run it with `.rigs/trl/site-packages` on the path, a base model and a folder for the results.
"""

import json
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl

QUESTIONS = ["Say yes.", "Is water wet?", "Two and two?"]
NEW_TOKENS = 24
_ANSWER = "Yes."
_QUICK = {"max_steps": 40, "learning_rate": 1e-2, "per_device_train_batch_size": 3}
_PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
_ENDING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}<|says|>{{ m.content }}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant<|says|>{% endif %}"
)


def _with_end_token(model, folder):
    """The end token is one that the base model has, and never ends with."""
    (folder / "template.jinja").write_text(_ENDING)
    return {"eos_token": "<300>", "chat_template_path": str(folder / "template.jinja")}


def _with_new_tokens(model, folder):
    """TRL takes the template and its tokens from another tokenizer, and resizes the model."""
    source = transformers.AutoTokenizer.from_pretrained(model)
    source.add_special_tokens({"eos_token": "<|over|>"})
    source.add_tokens(["<|turn|>", "<|says|>"], special_tokens=True)
    source.chat_template = _TURNS
    source.save_pretrained(folder / "source")
    return {"chat_template_path": str(folder / "source")}


def _train(model, folder, settings):
    chats = [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": _ANSWER}],
        }
        for question in QUESTIONS
    ]
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, save_strategy="no", **_QUICK, **_PLAIN, **settings),
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model(folder)
    return trainer


def _answer(trainer, question):
    tokenizer, chat = trainer.processing_class, [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = trainer.model.eval().generate(**prompt, max_new_tokens=NEW_TOKENS, **options)
    tokens = output.sequences[0, prompt["input_ids"].shape[1] :].tolist()
    scores = zip(output.logits, tokens, strict=True)
    return {
        "messages": chat,
        "prompt_token_ids": prompt["input_ids"][0].tolist(),
        "token_ids": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "logprobs": [float(logits[0].log_softmax(-1)[token]) for logits, token in scores],
    }


def _rewards(model, folder):
    """With the config of TRL's own guide, which names no task."""

    def chat(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    pairs = [{"chosen": chat(q, _ANSWER), "rejected": chat(q, "No.")} for q in QUESTIONS]
    trainer = trl.RewardTrainer(
        model,
        trl.RewardConfig(folder, save_strategy="no", **_QUICK | {"max_steps": 5}, **_PLAIN),
        train_dataset=datasets.Dataset.from_list(pairs),
        peft_config=peft.LoraConfig(modules_to_save=["score"]),
    )
    trainer.train()
    trainer.save_model(folder)
    chats = [each for pair in pairs for each in pair.values()]
    inputs = (trainer.processing_class.apply_chat_template(c, return_tensors="pt") for c in chats)
    rewards = [trainer.model.eval()(**each).logits.item() for each in inputs]
    return list(zip(chats, rewards, strict=True))


if __name__ == "__main__":
    model, root = sys.argv[1], Path(sys.argv[2])
    answers = {}
    for name, prepare in (("end-token", _with_end_token), ("new-tokens", _with_new_tokens)):
        trainer = _train(model, root / name, prepare(model, root))
        answers[name] = [_answer(trainer, question) for question in QUESTIONS]
    (root / "answers.json").write_text(json.dumps(answers))
    (root / "rewards.json").write_text(json.dumps(_rewards(model, root / "reward")))
