"""How MLX-LM's layers correspond to those of Transformers.

MLX-LM has its own code for each model, which may split, join or reorder weights under the same
names and shapes. So a model is listed here only if `tests/engine/test_mlx.py` finds that every
layer takes an adapter as it does in MLX itself.
"""

from adapter_commons.identity.checkpoint import bare

_TYPES = """
    afmoe apertus cohere cohere2 deepseek_v3 ernie4_5 gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm4 glm4_moe glm4_moe_lite gpt_oss gptj granite hunyuan_v1_dense lfm2 llama mellum
    ministral3 mistral mistral3 mixtral nemotron olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_5_vl
    qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl seed_oss smollm3 stablelm
    starcoder2
"""
MODEL_TYPES = tuple(_TYPES.split())
# MLX-LM ties their head only if the files lack one, and a converted copy may have one.
UNSURE_OF_TIE = ("gemma3", "gemma3_text")
_RENAMED = {".switch_mlp.": ".experts.", ".switch_glu.": ".", ".block_sparse_moe.": ".mlp."}


def transformers_name(module: str) -> str:
    """As `bare` gives it. Experts keep MLX-LM's three projections."""
    for theirs, usual in _RENAMED.items():
        module = module.replace(theirs, usual)
    return bare(module)
