"""Trains adapters with TRL, and notes what its `evaluate` gives on a file of each form.

Run it as `trl_training.py` is run. It writes the adapters, the files and `expected.json`.
"""

import json
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl

_PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
_PLAIN |= {"save_strategy": "no", "disable_tqdm": True}
_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{% for m in messages %}"
    "{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }}\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "é", "parameters": _PARAMETERS}}
]


def _said(role, text):
    return [{"role": role, "content": text}]


def _files():
    cases = [(f"Count {'é' * (n % 3)}to {n}.", " ".join(map(str, range(n)))) for n in range(1, 14)]
    chats = [(_said("user", q), _said("assistant", a)) for q, a in cases]
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    called = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    return {
        "chats": [{"prompt": q, "completion": a} for q, a in chats],
        "messages": [{"messages": q + a + q + a} for q, a in chats],
        "plain": [{"prompt": q, "completion": f" {a}"} for q, a in cases],
        "texts": [
            {"text": f"{'<s>' * (len(a) % 2)}{q} {a}{'</s>' * (len(a) % 3 == 0)}"} for q, a in cases
        ],
        "variables": [
            {"prompt": q, "completion": a, "chat_template_kwargs": {"mood": "glad"}}
            for q, a in chats
        ],
        "tools": [
            {"prompt": q, "completion": called, "tools": json.dumps(_TOOLS)} for q, _ in chats
        ],
        "pairs": [
            {"chosen": q + a, "rejected": q + _said("assistant", "0 " * (14 - at))}
            for at, (q, a) in enumerate(chats)
        ],
        "plain-pairs": [
            {"prompt": q, "chosen": f" {a}", "rejected": f" {a[::-1]}."} for q, a in cases
        ],
    }


def _loaded(model, folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    has_own = (folder / "tokenizer.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder if has_own else model)
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True), tokenizer


def main(model, root):
    data = {}
    for name, rows in _files().items():
        (root / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        data[name] = datasets.Dataset.from_list(rows)
    (root / "template.jinja").write_text(_TEMPLATE)
    lora = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    for adapter, own in (
        ("own", {"chat_template_path": str(root / "template.jinja")}),
        ("bare", {}),
    ):
        config = trl.SFTConfig(root / adapter, max_steps=15, learning_rate=1e-2, **_PLAIN, **own)
        trainer = trl.SFTTrainer(
            model, config, train_dataset=data["chats"], peft_config=peft.LoraConfig(**lora)
        )
        trainer.train()
        trainer.save_model(root / adapter)

    def evaluated(kind, config, loaded, name):
        sets = {"train_dataset": data[name], "eval_dataset": data[name]}
        return kind(loaded[0], args=config, processing_class=loaded[1], **sets).evaluate()

    expected = []
    for adapter, name, flags, settings in [
        *(("own", name, [], {}) for name in list(data)[:6]),
        ("bare", "chats", [], {}),
        ("own", "messages", ["--assistant-only"], {"assistant_only_loss": True}),
        ("own", "chats", ["--max-length", "32"], {"max_length": 32}),
    ]:
        found = {}
        for field, size in (("eval_loss", 8), ("loss", 64)):
            config = trl.SFTConfig(
                root / "x", per_device_eval_batch_size=size, **_PLAIN, **settings
            )
            found[field] = evaluated(trl.SFTTrainer, config, _loaded(model, root / adapter), name)[
                "eval_loss"
            ]
        expected.append([adapter, name, flags, found])
    whole = {"per_device_eval_batch_size": 64, **_PLAIN}
    for name in ("pairs", "plain-pairs"):
        base, tokenizer = _loaded(model, root / "own")
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        sets = {
            "train_dataset": data[name],
            "eval_dataset": data[name],
            "processing_class": tokenizer,
        }
        found = trl.DPOTrainer(
            base.merge_and_unload(), reference, trl.DPOConfig(root / "x", **whole), **sets
        ).evaluate()
        expected.append(["own", name, [], {"reward_accuracy": found["eval_rewards/accuracies"]}])
        trainer = trl.RewardTrainer(
            model,
            trl.RewardConfig(root / f"reward-{name}", max_steps=3, learning_rate=1e-3, **whole),
            train_dataset=data[name],
            eval_dataset=data[name],
            peft_config=peft.LoraConfig(modules_to_save=["score"]),
        )
        trainer.train()
        trainer.save_model(root / f"reward-{name}")
        found = trainer.evaluate()
        measures = {"loss": found["eval_loss"], "preference_accuracy": found["eval_accuracy"]}
        expected.append([f"reward-{name}", name, [], measures])
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
