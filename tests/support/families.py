"""The families of models that are served, and what the tests prove of each.

`python -m tests.support.families` writes the table in docs/models.md from this list.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
LORA, SCALED, EXPERTS, SOFT, PREFIX, CLASSIFIER, IMAGES = KINDS = (
    *("LoRA", "DoRA", "Expert LoRA", "Soft prompt", "Prefix", "Classifier", "Images"),
)
_TEXT = (LORA, SCALED, SOFT, PREFIX, CLASSIFIER)
_MIXTURE = (*_TEXT, EXPERTS)
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ONE_KEY_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}
_FALCON = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma4")
_TWO_KINDS = ["sliding_attention", "full_attention"]
_LOOKS_AHEAD = {"layer_types": _TWO_KINDS, "sliding_window": 96, "hidden_size_per_layer_input": 0}
_LOOKS_AHEAD |= {"use_bidirectional_attention": "vision"}
# Embeddings for each layer, and two layers that use the keys and values of the first two.
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
PER_LAYER |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
PER_LAYER |= {"layer_types": _TWO_KINDS * 2, "sliding_window": 48}


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    kinds: tuple[str, ...]
    changes: dict = field(default_factory=dict)
    # On a CPU.
    dtype: str = "float32"
    # In float16, a rig runs vLLM's GPU kernels for LoRA, and in float32 our CPU kernel.
    on_rig: str | None = None
    over_two_ranks: bool = False
    # Whether CI runs it on a CPU. `make test-all` runs all.
    in_ci: bool = False

    @property
    def dtype_on_a_gpu(self):
        """The kernels for LoRA take 16 bits there, and vLLM refuses float16 for newer Gemmas."""
        is_wide = self.dtype == "bfloat16" or self.model_type.startswith(_NO_FLOAT16)
        return "bfloat16" if is_wide else "float16"

    @property
    def id(self):
        return re.sub(r"\W+", "-", self.name.lower()).strip("-")


FAMILIES = (
    Family("Llama", "llama", _TEXT, on_rig="float16"),
    Family("Mistral", "mistral", _TEXT),
    Family("Qwen2", "qwen2", _TEXT),
    Family("Qwen3", "qwen3", _TEXT),
    Family("Gemma", "gemma", _TEXT),
    Family("Gemma 2", "gemma2", _TEXT),
    Family("Phi", "phi", _TEXT, {"num_attention_heads": 2}),
    Family("Phi-3", "phi3", _TEXT, {"num_attention_heads": 2}),
    Family("GPT-2", "gpt2", _TEXT, on_rig="float16"),
    Family("GPT-NeoX", "gpt_neox", (LORA, SOFT), {"num_attention_heads": 2}),
    Family("StarCoder", "gpt_bigcode", (LORA, SOFT), _ONE_KEY_HEAD),
    Family("Bloom", "bloom", _TEXT),
    Family("Falcon, one key-value head", "falcon", (LORA, SCALED, SOFT, CLASSIFIER), _FALCON),
    Family(
        "Falcon, grouped heads",
        "falcon",
        (LORA, SCALED, SOFT, CLASSIFIER),
        _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
        on_rig="float16",
        over_two_ranks=True,
    ),
    Family(
        "Qwen3-MoE",
        "qwen3_moe",
        _MIXTURE,
        _EXPERTS | {"moe_intermediate_size": 192},
        on_rig="float16",
        over_two_ranks=True,
    ),
    Family(
        "Qwen2-MoE",
        "qwen2_moe",
        _MIXTURE,
        {"num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 2}
        | {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 192},
    ),
    Family("Mixtral", "mixtral", _MIXTURE, _EXPERTS, on_rig="float16"),
    Family(
        "gpt-oss",
        "gpt_oss",
        _MIXTURE,
        _EXPERTS | {"intermediate_size": 128, "sliding_window": 48},
        on_rig="float16",
        over_two_ranks=True,
    ),
    Family(
        "Qwen3.5", "qwen3_5", (LORA, SCALED, SOFT, CLASSIFIER, IMAGES), dtype="bfloat16", in_ci=True
    ),
    Family(
        "Gemma 3", "gemma3", (LORA, SCALED, SOFT, CLASSIFIER, IMAGES), on_rig="float32", in_ci=True
    ),
    Family("Gemma 4", "gemma4", (LORA, SCALED, SOFT, PREFIX, IMAGES), _LOOKS_AHEAD),
    Family(
        "Gemma 4 E2B and E4B",
        "gemma4",
        (LORA, SCALED, PREFIX, IMAGES),
        PER_LAYER,
        on_rig="float32",
        over_two_ranks=True,
        in_ci=True,
    ),
    Family(
        "Gemma 3n",
        "gemma3n_text",
        (LORA, SCALED, SOFT, PREFIX),
        PER_LAYER | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "laurel_rank": 16},
        on_rig="float32",
        in_ci=True,
    ),
    Family("Mistral 3", "mistral3", (LORA, SCALED, SOFT, IMAGES)),
    Family("Qwen2.5-VL", "qwen2_5_vl", (LORA, SCALED, SOFT, IMAGES), over_two_ranks=True),
    Family("Qwen3-VL", "qwen3_vl", (LORA, SCALED, SOFT, IMAGES), on_rig="float16"),
)


def table():
    rows = [["Model", *KINDS, "Tested on"], ["---"] * (len(KINDS) + 2)]
    for family in FAMILIES:
        places = {
            f"CPU in {family.dtype}": True,
            "two CPU ranks": family.over_two_ranks,
            f"rig in {family.on_rig}": family.on_rig,
        }
        marks = ("yes" if kind in family.kinds else "" for kind in KINDS)
        rows.append([family.name, *marks, ", ".join(filter(places.get, places))])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page_with_table():
    return re.sub(
        r"^\| Model \| LoRA \|.*\n(\|.*\n)+",
        lambda _: table(),
        PAGE.read_text(),
        count=1,
        flags=re.M,
    )


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
