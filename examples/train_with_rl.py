"""Trains a LoRA with TRL's AsyncGRPOTrainer, and samples from a running Adapter Server.

    adapter-server serve MODEL --transient-loads --adapter-roots runs
    python examples/train_with_rl.py MODEL runs/rl

It needs `trl` and `datasets`. The reward is a toy: the share of an answer that is letters.
"""

import argparse
from types import SimpleNamespace

import datasets
import peft
import torch
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

QUESTIONS = ["Name a fruit.", "Name a city.", "Name a colour.", "Name an animal."]


def share_of_letters(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in texts]


def plain_attention(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """For FlashAttention, whose causal mask is aligned with each sequence's last key."""
    outputs = []
    for queries, keys, values in zip(
        query.split(cu_seqlens_q.diff().tolist()),
        *(each.split(cu_seqlens_k.diff().tolist()) for each in (key, value)),
        strict=True,
    ):
        mask = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
        by_head = (each.transpose(0, 1) for each in (queries, keys, values))
        output = torch.nn.functional.scaled_dot_product_attention(
            *by_head, attn_mask=mask, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def settings_for_a_cpu() -> dict[str, bool]:
    """Two of the trainer's helpers assume a GPU. How it talks to the server stays as it is."""
    kernels = SimpleNamespace(flash_attn_varlen_func=plain_attention)
    async_grpo_trainer._flash_attn = lambda *_: kernels
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    return {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("output", help="a folder under the server's --adapter-roots")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    config = AsyncGRPOConfig(
        output_dir=args.output,
        vllm_server_base_url=args.url,
        max_steps=args.steps,
        learning_rate=3e-3,
        num_generations=4,
        max_completion_length=8,
        token_budget=128,
        max_concurrent_rollouts=8,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **({} if torch.cuda.is_available() else settings_for_a_cpu()),
    )
    prompts = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
    trainer = AsyncGRPOTrainer(
        args.model,
        reward_funcs=share_of_letters,
        args=config,
        train_dataset=datasets.Dataset.from_list(prompts * 100),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
