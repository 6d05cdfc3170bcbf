"""The sources that a request may name."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.errors import ForbiddenError, naming_adapter, reading_source
from adapter_commons.identity.callers import Caller
from adapter_commons.sources.source import BucketSource, HubSource, Source, confine, parse_source
from adapter_server.http.admin_bodies import DraftSource
from adapter_server.http.context import current_caller


def check_may_name_sources(caller: Caller) -> None:
    if caller.key:
        raise ForbiddenError(
            "only the admin key may name a source on the server, the Hub or a bucket; upload the "
            "adapter's files from a folder that you have"
        )


@dataclass(frozen=True)
class Sources:
    roots: Sequence[Path | BucketSource]
    has_hub: bool

    async def permitted(self, name: str, body: DraftSource) -> Source:
        with naming_adapter(name), reading_source():
            return await asyncio.to_thread(self._checked, body)

    def _checked(self, body: DraftSource) -> Source:
        source = parse_source(body.source, body.subfolder, body.revision)
        if isinstance(source, HubSource) and not self.has_hub:
            raise ForbiddenError(
                "the server was started with --no-hub-sources; download the adapter and upload it"
            )
        if isinstance(source, HubSource) and current_caller().key:
            raise ForbiddenError("only the admin key may name a source on the Hub; name a folder")
        return confine(source, self.roots)
