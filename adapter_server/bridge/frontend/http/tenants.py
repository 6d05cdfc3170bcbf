"""Keeps each tenant's stored responses and named images apart."""

import asyncio
from collections import defaultdict
from functools import partial
from typing import Any

from adapter_commons.catalog.purges import Purged
from adapter_server.bridge.contract import frontend as patches
from adapter_server.catalog_copy.follower import Follower
from adapter_server.http.context import current_caller, current_context


class _Tasks(dict[str, "asyncio.Task[Any]"]):
    def __setitem__(self, response_id: str, task: "asyncio.Task[Any]") -> None:
        """A background response counts as running until it ends."""
        running = current_context.get().running.pop_all()
        task.add_done_callback(lambda _: running.close())
        super().__setitem__(response_id, task)


def separate_tenants(state: Any, follower: Follower) -> None:
    """Change the handlers that `init_app_state` left in `state`."""
    if responses := state.openai_serving_responses:
        for patch in (patches.STORED_RESPONSES, patches.STORED_MESSAGES, patches.STORED_EVENTS):
            stores = defaultdict[str, Any](dict)
            patch.vary(responses, partial(_own, stores))
            follower.on_purge.append(partial(_forget, stores))
        patches.BACKGROUND_TASKS.vary(responses, partial(_own, defaultdict(_Tasks)))


def with_own_media_ids(messages: Any) -> Any:
    """vLLM caches an image under the `uuid` that its caller chose.

    The operator's get a space in front too, so that none can equal a tenant's or an image's hash.
    """
    prefix = current_caller().cache_owner

    def own(part: Any) -> Any:
        has_id = isinstance(part, dict) and part.get("uuid") is not None
        return {**part, "uuid": f"{prefix} {part['uuid']}"} if has_id else part

    def rewritten(message: Any) -> Any:
        content = message.get("content") if isinstance(message, dict) else None
        is_parts = content is not None and not isinstance(content, str)
        return {**message, "content": list(map(own, content or ()))} if is_parts else message

    return list(map(rewritten, messages))


def _own(stores: dict[str, Any], _: object) -> Any:
    return stores[current_caller().cache_owner]


def _forget(stores: dict[str, Any], purged: Purged) -> None:
    for owner in list(filter(purged.covers, stores)):
        del stores[owner]
