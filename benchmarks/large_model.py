"""A model of Llama 3.2 1B's shape with random weights, which is saved on first use."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.adapters import WORK
from tests.support.models import SMOLLM

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    tie_word_embeddings=True,
    bos_token_id=1,
    eos_token_id=2,
)


def large_model() -> str:
    if not (folder := WORK / "llama-1b").exists():
        torch.manual_seed(0)
        unfinished = folder.with_suffix(".part")
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        model.save_pretrained(unfinished)
        _save_tokenizer(unfinished)
        unfinished.rename(folder)
    return str(folder)


def _save_tokenizer(folder: Path) -> None:
    """SmolLM2's, with a made-up word for each further id, so that every token has a text."""
    small = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    fields = json.loads(small.backend_tokenizer.to_str())
    fields["model"]["vocab"] |= {f"word{at}": at for at in range(len(small), CONFIG.vocab_size)}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(fields)),
        bos_token=small.bos_token,
        eos_token=small.eos_token,
        chat_template=small.chat_template,
    ).save_pretrained(folder)
