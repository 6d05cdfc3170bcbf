"""The results of `make sweep` that the package ships, and what they vouch for."""

from collections.abc import Set
from pathlib import Path

import msgspec

from adapter_server.proof.verdict import Verdict

FILE = Path(__file__).with_name("table.json")


class Case(msgspec.Struct, omit_defaults=True):
    dtype: str
    # The switches that it turns in the architecture's plain config.
    turned: list[str]
    verdict: Verdict
    # All that its miniature has, as `switches` lists them.
    switches: list[str] = []


class Table(msgspec.Struct):
    # The device, and the releases of the libraries.
    machine: dict[str, str]
    cases: dict[str, list[Case]]

    def vouches(self, architecture: str, dtype: str, switches: Set[str]) -> Verdict | None:
        """Every switch must have been in an exact case. All of them count only under one remedy."""
        exact = [
            case
            for case in self.cases.get(architecture, ())
            if case.dtype == dtype and case.verdict.outcome == "exact"
        ]
        for remedy in dict.fromkeys(case.verdict.remedy for case in exact):
            alike = [case for case in exact if case.verdict.remedy == remedy]
            # A remedy may cost speed, so it is taken only where the very same case needed it.
            groups = [{*case.switches} for case in alike]
            # A key that every case had may be one that vLLM cannot do without.
            is_covered = set.intersection(*groups) <= switches <= set.union(*groups)
            if switches in groups if remedy else is_covered:
                return alike[0].verdict
        return None


def shipped() -> Table:
    return msgspec.json.decode(FILE.read_bytes(), type=Table)
