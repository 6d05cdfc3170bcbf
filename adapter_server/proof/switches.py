"""Lists the switches of a miniature's config, in the words in which the table vouches for them.

A switch is a setting that differs from Transformers' default for that model. Sizes count only by
how they align, and a scale only as being set, since no code branches on their values.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from adapter_server.proof import shrinking
from adapter_server.proof.miniature import Design
from adapter_server.proof.shrinking import Settings

# These describe the model, or act only in training or in generation's settings.
NO_ARITHMETIC = re.compile(
    r"_.*|.*(drop|token_id|token_index|loss_coef|initializer|init_std|jitter|summary_).*"
    r"|(torch_)?dtype|architectures|model_type|transformers_version|use_cache|output_.*"
    r"|return_dict|id2label|label2id|problem_type|pretraining_tp|chunk_size_feed_forward"
    r"|is_(encoder_)?decoder|add_cross_attention|(.*_)?(nextn|mtp)_.*|num_logits_to_keep"
    r"|use_(mamba.*|mem_eff_path|associative_scan)|rescale_prenorm_residual"
    r"|time_step_(max|floor|scale|init_scheme)|linear_(a_log|dt)_.*"
)
_COUNTS = (*shrinking.LAYERS, *shrinking.QUERY_HEADS, *shrinking.KEY_HEADS)
_LENGTHS = re.compile(r".*(max_position_embeddings|n_positions|max_seq_len|model_max_length)")


def switches(design: Design) -> set[str]:
    text = design.config.get_text_config()
    settings, usual = text.to_dict(), type(text)().to_dict()
    found = {
        word
        for key, value in settings.items()
        for word in _words(key, value, usual.get(key, ...))
        if not NO_ARITHMETIC.fullmatch(key)
    }
    return found | set(_of_heads(text, settings)) | set(_of_context(design, settings))


def _of_heads(text: Any, settings: Settings) -> Iterator[str]:
    if heads := getattr(text, "num_attention_heads", 0):
        keys = next((settings[key] for key in shrinking.KEY_HEADS if settings.get(key)), heads)
        size = settings.get("head_dim") or text.hidden_size // heads
        yield f"head size {size}"
        yield f"{_sharing(heads, keys)} key heads"
        if size * heads != text.hidden_size:
            yield "heads wider or narrower than the model"


def _of_context(design: Design, settings: Settings) -> Iterator[str]:
    rope = settings.get("rope_parameters") or {}
    if design.context > (rope.get(shrinking.TRAINED) or design.context):
        yield f"a context beyond the first training's {rope['rope_type']}"


def is_read_by_transformers(key: str, design: Design) -> bool:
    text = design.config.get_text_config()
    sources = (_source(each.__module__) for each in (design.model_class, type(text)))
    return any(re.search(rf"\b{re.escape(key)}\b", source) for source in sources)


@cache
def _source(module: str) -> str:
    return inspect.getsource(sys.modules[module])


def _sharing(heads: int, keys: int) -> str:
    return "own" if keys == heads else "single" if keys == 1 else "grouped"


def _words(key: str, value: Any, usual: Any) -> Iterator[str]:
    name = key.rpartition(".")[2]
    is_size = name in shrinking.HIDDEN or "vocab_size" in name or shrinking.is_inner_width(name)
    if isinstance(value, dict):
        for inner, each in value.items():
            own = usual.get(inner, ...) if isinstance(usual, dict) else ...
            yield from _words(f"{key}.{'N' if str(inner).isdecimal() else inner}", each, own)
    elif isinstance(value, list | tuple):
        is_numbers = name in shrinking.SOME_LAYERS
        yield from [f"{key} is set"] if is_numbers and value else ()
        for each in () if is_numbers else value:
            is_usual = isinstance(usual, list | tuple) and each in usual and type(each) is float
            yield from () if is_usual else _words(key, each, ...)
    elif is_size and value:
        yield from [f"{key} is {value % 64} past a multiple of 64"] if value % 64 else ()
    elif value == usual or name in _COUNTS or _LENGTHS.fullmatch(name):
        return
    elif (type(value) is float or "theta" in name) and value not in (None, 0, 1):
        yield f"{key} is set"
    else:
        yield f"{key}={value}"
