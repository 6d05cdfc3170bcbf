"""Brings a request's cache salt into the keys of connectors that look only at its token ids.

Such a connector never sees the true ids. Each is XORed with a number from a stream that the salt
seeds, so equal prompts look equal to it only under equal salts, whichever pieces it hashes.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from random import Random
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.utils import ConstantList

from adapter_server.bridge.connectors import MULTI, Keys, connectors_in
from adapter_server.bridge.contract import scheduler as patches

# LMCache sends ids as signed integers of 32 bits.
_BITS = 31


def salt_tokens(connector: Any, transfer: Any, requests: Mapping[str, Any]) -> None:
    """`connector` is the scheduler's, made from `transfer`. `requests` are its own, by id."""
    if connector is None:
        return
    disguises = Disguises(requests)
    for each, described in zip(_leaves(connector), connectors_in(transfer), strict=True):
        if described.keys is Keys.TOKENS:
            for call in (call for call in patches.CONNECTOR_CALLS if call.applies):
                call.around(each)(disguises.call)
            if isinstance(each, SupportsHMA):
                patches.CONNECTOR_GROUPS.around(each)(disguises.call)


def _leaves(connector: Any) -> Iterator[Any]:
    if type(connector).__name__ == MULTI:
        for nested in connector._connectors:
            yield from _leaves(nested)
    else:
        yield connector


class Disguises:
    def __init__(self, requests: Mapping[str, Any]) -> None:
        self._requests = requests
        self._ids: WeakKeyDictionary[Any, _SaltedIds] = WeakKeyDictionary()

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a connector's method with its requests and steps disguised."""
        named = {name: self._disguised(value) for name, value in kwargs.items()}
        return method(*map(self._disguised, args), **named)

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, Request):
            return _DisguisedRequest(value, self._ids_of(value))
        return self._step(value) if isinstance(value, SchedulerOutput) else value

    def _ids_of(self, request: Any) -> "_SaltedIds":
        if (ids := self._ids.get(request)) is None:
            ids = self._ids[request] = _SaltedIds(request)
        ids.catch_up(request)
        return ids

    def _step(self, step: Any) -> Any:
        """A copy, since the workers get the step itself."""
        # This also lengthens the lists that a connector has kept from earlier calls.
        ids = {name: self._ids_of(self._requests[name]) for name in step.num_scheduled_tokens}
        step = copy(step)
        step.scheduled_new_reqs = list(map(copy, step.scheduled_new_reqs))
        for new in step.scheduled_new_reqs:
            new.prompt_token_ids, new.mm_features = ids[new.req_id].prompt, []
            if new.prefill_token_ids is not None:
                new.prefill_token_ids = ids[new.req_id].all[: len(new.prefill_token_ids)]
        if patches.RESUMED_IDS.applies:
            running = step.scheduled_cached_reqs = copy(step.scheduled_cached_reqs)
            running.all_token_ids = {
                name: ids[name].all[: len(true)] for name, true in running.all_token_ids.items()
            }
        return step


class _SaltedIds:
    """Prompt embeds and images seed the stream too, since their ids say nothing about them."""

    def __init__(self, request: Any) -> None:
        self._seed = hashlib.sha256(repr(request.cache_salt).encode())
        if (rows := request.prompt_embeds) is not None:
            self._seed.update(rows.contiguous().view(torch.uint8).numpy())
        self._stream = Random(self._seed.digest())
        self.all: list[int] = []
        # The text before an image keeps its ids, so a chat that adds an image finds its past.
        for image in sorted(request.mm_features, key=lambda each: each.mm_position.offset):
            self._extend(request.all_token_ids[len(self.all) : image.mm_position.offset])
            self._seed.update(repr(image.identifier).encode())
            self._stream.seed(self._seed.digest())
        self.catch_up(request)
        self.prompt = self.all[: request.num_prompt_tokens]

    def catch_up(self, request: Any) -> None:
        self._extend(request.all_token_ids[len(self.all) :])

    def _extend(self, tokens: list[int]) -> None:
        self.all.extend([token ^ self._stream.getrandbits(_BITS) for token in tokens])


class _DisguisedRequest:
    """It has no images, or LMCache would put their unsalted hashes in the place of their ids."""

    def __init__(self, request: Any, ids: _SaltedIds) -> None:
        vars(self).update(
            _request=request,
            prompt_token_ids=ids.prompt,
            all_token_ids=ConstantList(ids.all),
            _all_token_ids=ids.all,
            mm_features=[],
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._request, name, value)
