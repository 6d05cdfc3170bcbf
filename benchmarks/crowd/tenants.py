"""The crowd's callers: the operator, two calm tenants with their own adapters, and a loud one."""

import re
import time
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from adapter_server import Client
from benchmarks.crowd.loud import KINDS, Call, Loud
from benchmarks.crowd.requests import ACTIVATIONS, COMPLETIONS, GENERATE, Request
from tests.support.zoo import Zoo

ADMIN_KEY = "crowd-admin"
CALM, LOUD = ("ant/", "bee/"), "loud/"
_LOUD_CLIENTS = 4
# By name: a folder, and the options that it is added with.
Sources = dict[str, tuple[Path, dict[str, Any]]]


class Tenants:
    def __init__(
        self, server: Any, zoo: Zoo, served: Sources, more: Sources, context: int, seed: int
    ) -> None:
        """Each calm tenant gets all that the operator has `served`, and all three get `more`."""
        self._server, self._rng, admin = server, Random(seed), Client(server.url, ADMIN_KEY)
        self.keys = {t: admin.create_key(t[:-1], t, "manage").key for t in (*CALM, LOUD)}
        self.keys[""], self._names = ADMIN_KEY, {*served, *more}
        for tenant in ("", *CALM):
            for name, (folder, options) in (served | more if tenant else more).items():
                admin.add_adapter(tenant + name, folder, **options)
        admin.add_adapter(f"{LOUD}lora", zoo.loras["qv"])
        self._loud = Loud(LOUD, context, zoo.loras["qv"], Path(zoo.model), self._rng)

    def assigned(self, request: Request) -> Request:
        """To a caller who may send it, with that caller's names."""
        tenant, model = self._rng.choice(("", *CALM)), request.body.get("model")
        if not tenant or request.route in (GENERATE, ACTIVATIONS):
            return request
        if isinstance(model, str):
            own = re.sub(r"[^+* ]+", lambda at: tenant * (at[0] in self._names) + at[0], model)
            request = replace(request, body={**request.body, "model": own})
        return replace(request, tenant=tenant)

    def noise(self, kind: str | None = None) -> tuple[str, list[list[Call]]]:
        """That kind of load, or any loud one, and the calls of each of its clients."""
        kind = kind or self._rng.choice([*KINDS])
        # A polite client's calls end soon, so it makes many.
        rounds = range(50 if kind == "polite" else 2)
        draw = getattr(self._loud, kind)
        return kind, [[call for _ in rounds for call in draw()] for _ in range(_LOUD_CLIENTS)]

    def first_token_seconds(self) -> float:
        """Of a calm tenant's short request."""
        body = {"prompt": "Hello", "max_tokens": 1, "model": f"{CALM[0]}qv"}
        started, key = time.monotonic(), {"Authorization": f"Bearer {self.keys[CALM[0]]}"}
        self._server.http.post(COMPLETIONS, json=body, headers=key).raise_for_status()
        return time.monotonic() - started
