"""Two-layer random models with a byte tokenizer. They need no download."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load, load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from adapter_commons.identity.base_model import BaseModel, CacheShape
from adapter_commons.identity.checkpoint import Checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, WIDTH, CONTEXT = 320, 128, 512
FIRST_MARK = 259

SPECIALS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA_LIKE = {
    "hidden_size": WIDTH,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
}
_CONFIGS = {
    "llama": LLAMA_LIKE,
    # vLLM's Qwen2 derives the head size.
    "qwen2": {**LLAMA_LIKE, "num_attention_heads": 2, "num_key_value_heads": 1},
    "mistral": {**LLAMA_LIKE, "sliding_window": 64},
    "gemma": LLAMA_LIKE,
    # One sliding-window layer and one full one, in cache groups of their own, and soft caps.
    "gemma2": {**LLAMA_LIKE, "sliding_window": 48, "attn_logit_softcapping": 2.0},
    "qwen3": {**LLAMA_LIKE, "tie_word_embeddings": True},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT},
    "bloom": {"hidden_size": WIDTH, "n_layer": 2, "n_head": 2},
}
ARCHITECTURES = list(_CONFIGS)
_CONFIGS["falcon"] = {"max_position_embeddings": CONTEXT}


def save_tiny_model(architecture, folder, **changes):
    # Larger weights than the default, so that the context decides the logits.
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=VOCAB,
        initializer_range=0.08,
        **SPECIALS,
        **_CONFIGS.get(architecture, LLAMA_LIKE) | changes,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def with_own_head(model):
    """As after a merge: the config still says that the head is tied, and the files have both."""
    tensors = load_file(file := f"{model}/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 1)
    save_file(tensors, file, metadata={"format": "pt"})
    return model


def describe(model):
    """A tiny Llama-like model, as the readers see it."""
    shape = CacheShape(2, 2, 64)
    facts = (WIDTH, torch.float32, CONTEXT, shape, VOCAB)
    return BaseModel(Checkpoint(model), ("base",), "llama", *facts)


# For readers that need no file of the base model.
TINY_BASE = describe("tiny-llama-without-files")


def load_model(source):
    """With plain attention, since Transformers' default one leaves out Gemma 2's soft cap."""
    options = {"dtype": "float32", "attn_implementation": "eager"}
    auto = transformers.AutoModelForCausalLM
    if hasattr(transformers.AutoConfig.from_pretrained(source), "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(source, **options).eval()


def byte_tokenizer(*marks, words=(), **options):
    """`marks` are special tokens. They get the ids from `FIRST_MARK` on."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *marks, *words]
    tokens += [f"<{number}>" for number in range(len(tokens), VOCAB)]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(marks))
    tokenizer.add_tokens(list(words))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:",
        **options,
    )


def retrain(model):
    """Puts other weights under the same path. Returns the file that it replaced, as bytes."""
    file, noise = Path(model, "model.safetensors"), torch.Generator().manual_seed(1)
    before = file.read_bytes()
    tensors = {n: t + 0.05 * torch.randn(t.shape, generator=noise) for n, t in load(before).items()}
    save_file(tensors, file, metadata={"format": "pt"})
    return before
