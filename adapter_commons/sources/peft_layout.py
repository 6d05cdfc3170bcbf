"""Where PEFT puts an adapter's files. The CLI uses it too, so it imports no torch."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from adapter_commons.errors import AdapterError, TooLargeError, quote, quote_some

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILES = (TEMPLATE_FILE, TOOL_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE)
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
ADDED_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILES = (*VOCABULARY_FILES, *ADDED_TOKEN_FILES, GENERATION_FILE)
MODEL_CONFIG_FILE = "config.json"
# An export's, for what PEFT's config has no place for.
FACTS_FILE = "adapter_server.json"
# The arguments of ms-swift, from version 3 on and before it, and the keys that are read there.
SWIFT_FILES = ("args.json", "sft_args.json")
SWIFT_KEYS = (
    *("template", "template_type", "template_backend", "system"),
    *("use_chat_template", "response_prefix", "problem_type"),
)
PROCESSOR_FILES = ("chat_template.json", "preprocessor_config.json")
NOTE_FILES = (MODEL_CONFIG_FILE, FACTS_FILE, *SWIFT_FILES, *PROCESSOR_FILES)
VALUE_HEAD_FILE, PICKLED_VALUE_HEAD_FILE = "value_head.safetensors", "value_head.bin"
VALUE_HEAD_FILES = (VALUE_HEAD_FILE, PICKLED_VALUE_HEAD_FILE)
# It is read only beside a value head, to tell a reward model from a policy.
TRAINER_STATE_FILE = "trainer_state.json"
# What sentence-transformers saves. It names each later module's subfolder after its place and type.
MODULES_FILE, FIRST_MODULE_FILE = "modules.json", "sentence_bert_config.json"
SENTENCE_SETTINGS_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (
    *(MODULES_FILE, FIRST_MODULE_FILE, SENTENCE_SETTINGS_FILE),
    *("1_Pooling/config.json", "1_LogitScore/config.json"),
    *(
        f"{place}_{file}"
        for place in range(2, 6)
        for file in ("Dense/config.json", "Dense/model.safetensors", "Normalize/config.json")
    ),
)
# What a trainer may save beside the config and the weights, apart from pickles.
COMPANION_FILES = (
    *(*TEMPLATE_FILES, *TOKENIZER_FILES, *NOTE_FILES),
    *(VALUE_HEAD_FILE, TRAINER_STATE_FILE, *SENTENCE_FILES),
)
SHARD_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
SHARD = re.compile(r"adapter_model-(\d{5})-of-(\d{5})\.safetensors", re.ASCII)
WHOLE_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
MLX_WEIGHTS_FILE = "adapters.safetensors"
CAIKIT_PROMPT_FILE = "decoder.pt"
CAIKIT_CONFIG_FILE = "config.yml"
CAIKIT_ENCODER_FILE = "encoder.pt"
CAIKIT_EXTRAS = (CAIKIT_CONFIG_FILE, CAIKIT_ENCODER_FILE)
# A folder with one of these holds an adapter.
MARKER_FILES = (CONFIG_FILE, CAIKIT_PROMPT_FILE)
_HASHED_FILES = (
    *(CONFIG_FILE, WEIGHTS_FILE, PICKLED_WEIGHTS_FILE),
    *(*TEMPLATE_FILES, CAIKIT_PROMPT_FILE, *CAIKIT_EXTRAS),
)
# Every file that is ever read from a source, apart from shards.
ADAPTER_FILES = tuple(
    dict.fromkeys((*_HASHED_FILES, *COMPANION_FILES, PICKLED_VALUE_HEAD_FILE, MLX_WEIGHTS_FILE))
)
NESTED_FILES = tuple(name for name in ADAPTER_FILES if "/" in name)
MAX_CONFIG_BYTES = 2**20
_TEXT_LIMITS = {
    **dict.fromkeys((CONFIG_FILE, CAIKIT_CONFIG_FILE), MAX_CONFIG_BYTES),
    **dict.fromkeys((TEMPLATE_FILE, TOOL_TEMPLATE_FILE), MAX_CONFIG_BYTES // 8),
    # Older versions list every added token there, and Gemma 3 has thousands.
    TOKENIZER_CONFIG_FILE: 4 * MAX_CONFIG_BYTES,
    **dict.fromkeys((*ADDED_TOKEN_FILES, GENERATION_FILE), MAX_CONFIG_BYTES),
    # Gemma 3's tokenizer.json has 33 MB.
    **dict.fromkeys((*VOCABULARY_FILES, TRAINER_STATE_FILE), 64 * MAX_CONFIG_BYTES),
    **dict.fromkeys(NOTE_FILES, 4 * MAX_CONFIG_BYTES),
    **{name: MAX_CONFIG_BYTES for name in SENTENCE_FILES if name.endswith(".json")},
}
MAX_COMPANION_BYTES = 128 * MAX_CONFIG_BYTES


def locate(source: Path) -> Path:
    """The folder with the adapter: `source`, or its only subfolder that has one."""
    if not source.is_dir():
        first = "unpack it, and " if source.suffix == ".zip" else ""
        raise AdapterError(
            f"{quote(source.name)} is not a folder; {first}give the folder that holds {CONFIG_FILE}"
        )
    if any((source / marker).is_file() for marker in MARKER_FILES):
        return source
    if (source / "router_config.json").is_file():
        raise AdapterError(
            "it is a Router of sentence-transformers, which is not served; save each route as a "
            "model of its own, and add those"
        )
    found = [file for marker in MARKER_FILES for file in source.glob(f"*/{marker}")]
    if not found and _is_chatglm_prefix(source / MODEL_CONFIG_FILE):
        raise AdapterError(
            "it is a prefix from ChatGLM's own P-tuning code, which is no PEFT adapter; train it "
            "with PEFT's PrefixTuningConfig"
        )
    if not found:
        check_not_whole_model([name for name in WHOLE_MODEL_FILES if (source / name).is_file()])
    return source / only_subfolder({file.parent.name for file in found if file.is_file()})


def is_mlx(files: Collection[str]) -> bool:
    """Whether the weights are MLX-LM's. If PEFT's are there too, those count."""
    of_peft = WEIGHTS_FILE in files or PICKLED_WEIGHTS_FILE in files or shards_among(files)
    return MLX_WEIGHTS_FILE in files and not of_peft


def safe_weights(files: Collection[str]) -> list[str]:
    """The safetensors files that hold the adapter's weights."""
    if is_mlx(files):
        return [MLX_WEIGHTS_FILE]
    return [WEIGHTS_FILE] if WEIGHTS_FILE in files else shards_among(files)


def check_not_whole_model(files: Collection[str]) -> None:
    """`files` are those of a source that has no adapter."""
    if found := [name for name in WHOLE_MODEL_FILES if name in files]:
        raise AdapterError(
            f"it is a whole model, with {found[0]} and no {CONFIG_FILE}; serve it as the base "
            "model of a server of its own, or give the adapter as it was saved before merging"
        )


def shards_among(files: Iterable[str]) -> list[str]:
    """Transformers' `save_pretrained` splits an adapter that is over its `max_shard_size`."""
    return sorted(filter(SHARD.fullmatch, files))


def _is_chatglm_prefix(config: Path) -> bool:
    if not config.is_file():
        return False
    with config.open("rb") as stream:
        return bool(re.search(rb'"pre_seq_len":\s*\d', stream.read(MAX_CONFIG_BYTES)))


def only_subfolder(choices: Collection[str]) -> str:
    """`choices` are those that hold an adapter."""
    if not choices:
        raise AdapterError(
            f"its folder has no {CONFIG_FILE}; give the folder that PEFT's save_pretrained wrote, "
            "or MLX-LM's --adapter-path"
        )
    if len(choices) > 1:
        raise AdapterError(
            f"its folder holds several adapters; give one of the subfolders {quote_some(choices)}"
        )
    return next(iter(choices))


def check_sizes(sizes: Mapping[str, int], max_adapter_bytes: int) -> None:
    for name, size in sizes.items():
        check_size(name, size, max_adapter_bytes)
    total = sum(sizes[name] for name in shards_among(sizes))
    check_size("the sum of its shards", total, max_adapter_bytes)


def check_size(file_name: str, size: int, max_adapter_bytes: int) -> None:
    if file_name in _TEXT_LIMITS:
        check_text_size(file_name, size)
    elif size > max_adapter_bytes:
        raise TooLargeError(
            f"{file_name} takes {size} bytes, over the limit of {max_adapter_bytes}; restart with "
            f"--max-adapter-mib {size // 2**20 + 1}"
        )


def check_text_size(file_name: str, size: int) -> None:
    limit = next(
        limit for name, limit in _TEXT_LIMITS.items() if file_name in (name, Path(name).name)
    )
    if size > limit:
        raise TooLargeError(
            f"{file_name} is over the limit of {limit} bytes; use the one that training saved"
        )


def hash_files(folder: Path, names: Iterable[str] = _HASHED_FILES) -> str:
    """The SHA-256 of the adapter's config, followed by its weights and templates."""
    content = hashlib.sha256()
    for file in (folder / name for name in names):
        if file.is_file():
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: content)
    return content.hexdigest()
