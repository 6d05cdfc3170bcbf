"""Gives vLLM's front end the tokenizer, token ids and generation settings of the request at hand.

vLLM keeps one of each, in attributes of its engine client and of its routes' handlers. We make
those attributes vary with the request.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache
from vllm.tokenizers.hf import get_cached_tokenizer

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import AdapterError, RequestError, quote
from adapter_commons.identity.adapter import Selection
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.tokenizer.loading import check_cost
from adapter_commons.tokenizer.reader import encodes_as_base
from adapter_commons.tokenizer.stored import StoredTokenizer
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.rules import Rules
from adapter_server.bridge.frontend.text.bounds import TextBounds
from adapter_server.bridge.frontend.text.detokenizing import contain_failures
from adapter_server.bridge.frontend.text.threads import TenantThreads, TextThreads
from adapter_server.bridge.frontend.text.tokenizer import bound_tokenizer, copying_on_demand
from adapter_server.bridge.temperatures import allow_high_temperatures
from adapter_server.http.context import current_context
from adapter_server.serving.lease import Lease

# From vLLM 0.36, the application sets these on the renderer.
_RENDERER_SETTINGS = ("chat_template_config", "mm_request_policy", "fingerprint_settings")
_KEPT_REFUSALS = 1024


@dataclass(frozen=True)
class Vocabulary:
    """Copies of vLLM's objects, for the adapters that differ from the base model in one way."""

    model_config: Any
    renderer: Any
    input_processor: Any
    sampling_defaults: Mapping[str, Any]
    # The stored tokenizer, unless the base model's applies.
    folder: Path | None = None
    # The class that parses its tool calls and reasoning, once a route has asked.
    parsers: list[Any] = field(default_factory=list)
    # The renderer of which `renderer` is a copy. Equal tokenizers share it.
    original: Any = None
    rules: Rules | None = None


_chosen: ContextVar[Vocabulary | None] = ContextVar("vocabulary")


def current_vocabulary() -> Vocabulary | None:
    """None for the base model's."""
    context = current_context.get(None)
    return _chosen.get(context.lease.vocabulary if context and context.lease else None)


@contextmanager
def using(vocabulary: Vocabulary | None) -> Iterator[None]:
    token = _chosen.set(vocabulary)
    try:
        yield
    finally:
        _chosen.reset(token)


def vary_with_request(owner: object) -> None:
    """Makes those of these attributes that `owner` has follow the request's vocabulary."""
    for patch, name in (
        (patches.RENDERER, "renderer"),
        (patches.MODEL_CONFIG, "model_config"),
        (patches.INPUT_PROCESSOR, "input_processor"),
        (patches.SAMPLING_DEFAULTS, "sampling_defaults"),
    ):
        if patch.is_on(owner):
            patch.vary(owner, lambda base, name=name: getattr(current_vocabulary(), name, base))  # type: ignore[misc]


_Key = tuple[str, int, bool]


def _key(selection: Selection) -> _Key:
    """All that a `Vocabulary` depends on."""
    digests = "".join(part.digest for part in selection.tokenizers)
    return digests, selection.vocabulary, bool(selection.classes)


class Vocabularies:
    def __init__(self, engine: Any, limits: Limits, checkpoint: Checkpoint) -> None:
        config, self._engine_config = engine.model_config, engine.vllm_config
        defaults = config.get_diff_sampling_param()
        self.base = Vocabulary(config, engine.renderer, engine.input_processor, defaults)
        self._cached: LRUCache[_Key, Vocabulary] = LRUCache(limits.max_tokenizers)
        self._refused: LRUCache[_Key, str] = LRUCache(_KEPT_REFUSALS)
        self._renderers: WeakValueDictionary[str, Any] = WeakValueDictionary()
        # One is built at a time, since a large tokenizer takes hundreds of megabytes.
        self._builder = TenantThreads("tokenizer-build", threads=1, each=1)
        self._checkpoint = checkpoint
        self._building: WeakValueDictionary[_Key, asyncio.Lock] = WeakValueDictionary()
        self.threads = TextThreads(config.renderer_num_workers)
        self.bounds = TextBounds(config.max_model_len, limits.max_request_bytes)
        self._bound(engine.renderer)
        contain_failures(engine.output_processor)
        patches.DETOKENIZER.vary(engine.output_processor, lambda _: engine.renderer.tokenizer)
        vary_with_request(engine)
        allow_high_temperatures()

    async def attach(self, lease: Lease) -> None:
        """Comes before anything is rendered or checked for the lease."""
        selection = lease.selection
        if not any(key := _key(selection)):
            return
        folder = await lease.tokenizer_folder(is_known=key in self._cached)
        if (found := self._cached.get(key)) is None:
            async with self._building.setdefault(key, asyncio.Lock()):
                found = self._cached.get(key) or await self._built(key, folder, lease)
                self._cached[key] = found
        lease.vocabulary = found

    async def _built(self, key: _Key, folder: Path | None, lease: Lease) -> Vocabulary:
        if key not in self._refused:
            try:
                building = self._builder.submit(self.build, key[1], folder, classifies=key[2])
                return await asyncio.wrap_future(building)
            except AdapterError as error:
                self._refused[key] = str(error)
        raise RequestError(f"{quote(str(lease))} must be added again, since {self._refused[key]}")

    def of(self, lease: Lease) -> Vocabulary:
        assert lease.vocabulary or not any(_key(lease.selection)), "attach it"
        return lease.vocabulary or self.base

    def build(
        self, size: int, folder: Path | None = None, *, classifies: bool = False
    ) -> Vocabulary:
        """`size` is 0 for the base model's."""
        stored = StoredTokenizer.open(folder) if folder else None
        config, processor = copy(self.base.model_config), copy(self.base.input_processor)
        config.model_arch_config = copy(config.model_arch_config)
        config.model_arch_config.vocab_size = size or config.get_vocab_size()
        if classifies:
            config.max_logprobs = -1  # Each label comes back as one.
        if stored and stored.generation is not None:
            # As in a trainer, the tokenizer's end token counts too. vLLM adds it.
            ends = processor.generation_config_fields.get("eos_token_id")
            fields = {"eos_token_id": ends, **stored.generation}
            processor.generation_config_fields = fields
            patches.GENERATION_CONFIG.set(config, fields.copy)
        original = self.base.renderer
        if stored and stored.content:
            original = self._renderers.get(stored.content) or self._renderer(stored, config)
            self._renderers[stored.content] = original
            # vLLM's processors for images and audio encode with the base model's tokenizer.
            if config.multimodal_config and not encodes_as_base(
                stored.describe(), self._checkpoint
            ):
                config.multimodal_config = None
        renderer = copy(self.base.renderer if config.multimodal_config else original)
        renderer.tokenizer, processor.renderer = original.tokenizer, renderer
        renderer.model_config = processor.model_config = config
        own = folder if stored and stored.content else None
        defaults = config.get_diff_sampling_param()
        rules = None
        if stored and stored.generation and config.generation_config != "vllm":
            rules = Rules.of(processor.generation_config_fields, renderer.tokenizer)
        return Vocabulary(
            config, renderer, processor, defaults, own, original=original, rules=rules
        )

    def _renderer(self, stored: StoredTokenizer, model_config: Any) -> Any:
        base, config = self.base.renderer, copy(self._engine_config)
        config.model_config = copy(model_config)
        config.model_config.multimodal_config = None
        # An adapter's own template comes by another way.
        shared = ("chat_template", "name_or_path", "truncation_side")
        check_cost(described := stored.describe(), self._checkpoint)
        tokenizer = described.build(**{name: getattr(base.tokenizer, name) for name in shared})
        with copying_on_demand():
            renderer = type(base)(config, get_cached_tokenizer(tokenizer))
        vars(renderer).update({k: v for k, v in vars(base).items() if k in _RENDERER_SETTINGS})
        self._bound(renderer)
        return renderer

    def _bound(self, renderer: Any) -> None:
        patches.RENDER_THREADS.set(renderer._executor, self.threads.submit)
        if renderer.tokenizer is not None:
            bound_tokenizer(renderer.tokenizer, self.bounds)
