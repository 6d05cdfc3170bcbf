"""Runs the cases of one architecture."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

from adapter_commons.errors import StartupError
from adapter_server.bridge.frontend.proving.attempts import compare_once
from adapter_server.bridge.frontend.proving.setting import Setting
from adapter_server.bridge.frontend.startup.flags import default_flags
from adapter_server.bridge.frontend.startup.model import in_one_line
from adapter_server.proof.miniature import Miniature
from adapter_server.proof.shrinking import Settings
from adapter_server.proof.switches import switches
from adapter_server.proof.table import Case
from adapter_server.proof.verdict import Outcome, Verdict
from adapter_server.trust.model_check import with_every_kind
from adapter_server.trust.peft_referee import through_peft
from sweep.architectures import settings_of
from sweep.turning import Turns, groups_of_turns

WIDE, NARROW = "float32", "bfloat16"


class Family:
    def __init__(self, architecture: str, on_case: Callable[[Case], None]) -> None:
        self._architecture, self._on_case = architecture, on_case
        self.cases: list[Case] = []

    def sweep(self, *, only_plain: bool = False) -> None:
        """The plain config, then each group of switches, then all exact ones in 16 bits."""
        usable = [WIDE] if _is_exact(wide := self.run(WIDE, {})) else []
        if not (only_plain and usable) and _is_exact(self.run(NARROW, {}, wide.verdict)):
            usable.append(NARROW)
        if only_plain or not usable:
            return
        with TemporaryDirectory() as folder:
            plain = settings_of(self._architecture, {})
            groups = groups_of_turns(_setting(folder, plain, usable[0]), plain)
        exact = [found for group in groups for found in self._narrow_down(usable[0], group)]
        if usable == [WIDE, NARROW]:
            # A remedy changes the code that runs, so each one has a case of its own.
            for remedy in dict.fromkeys(case.verdict.remedy for _, case in exact):
                if remedy.hidden_keys and not remedy.uses_transformers:
                    continue  # With those keys hidden, it is the plain case again.
                alike = [pair for pair in exact if pair[1].verdict.remedy == remedy]
                self._narrow_down(NARROW, _united([t for t, _ in alike]), alike[0][1].verdict)

    def run(self, dtype: str, turns: Turns, finer: Verdict | None = None) -> Case:
        turned = {key: value for turn in turns.values() for key, value in turn.items()}
        case = Case(dtype, list(turns), *judge(self._architecture, dtype, turned, finer))
        if _is_exact(case) or len(turns) < 2:
            self.cases.append(case)
        self._on_case(case)
        return case

    def _narrow_down(
        self, dtype: str, turns: Turns, finer: Verdict | None = None
    ) -> list[tuple[Turns, Case]]:
        """A group that fails is split until each failure has one switch. Returns the others."""
        if _is_exact(case := self.run(dtype, turns, finer)):
            return [(turns, case)]
        names, half = list(turns), len(turns) // 2
        # Finding the one switch that Transformers itself refuses takes no engine.
        for name in names if half and case.verdict.outcome is Outcome.INCOMPARABLE else ():
            if not is_a_model(self._architecture, turns[name]):
                self.run(dtype, {name: turns[name]})
                return self._narrow_down(dtype, {n: turns[n] for n in names if n != name}, finer)
        parts = [{name: turns[name] for name in part} for part in (names[:half], names[half:])]
        return [found for part in parts if half for found in self._narrow_down(dtype, part, finer)]


def judge(
    architecture: str, dtype: str, turned: Settings, finer: Verdict | None = None
) -> tuple[Verdict, list[str]]:
    """What `check --model` says of that config, and the switches of an exact one."""
    try:
        settings = settings_of(architecture, turned)
    except Exception as error:  # Each config class fails in its own way.
        return Verdict(Outcome.INCOMPARABLE, f"Transformers refuses it: {in_one_line(error)}"), []
    with TemporaryDirectory() as folder:
        try:
            setting = _setting(folder, settings, dtype)
        except StartupError as error:
            return Verdict(
                Outcome.REFUSED, re.sub(f"(the base model )?{folder!r}", "the model", str(error))
            ), []
        verdict = asyncio.run(compare_once(setting, lambda _: nullcontext(), through_peft, finer))
        return verdict, sorted(switches(setting.design)) if verdict.outcome is Outcome.EXACT else []


def is_a_model(architecture: str, turned: Settings) -> bool:
    with TemporaryDirectory() as folder, suppress(Exception):
        design = _setting(folder, settings_of(architecture, turned), NARROW).design
        return bool(Miniature(design, Path(folder, "miniature")).linear_layers)
    return False


def _setting(folder: str, settings: Settings, dtype: str) -> Setting:
    Path(folder, "config.json").write_text(json.dumps(settings))
    args = deepcopy(default_flags())
    args.model, args.dtype, args.language_model_only = folder, dtype, "text_config" in settings
    return with_every_kind(args)


def _united(groups: list[Turns]) -> Turns:
    """A config has one kind of rotary scaling, and Llama 3's is the most common."""
    turns = {name: turn for group in groups for name, turn in group.items()}
    ropes = [name for name in turns if name.startswith("rope_type")]
    kept = "rope_type=llama3" if "rope_type=llama3" in ropes else next(iter(ropes), None)
    return {name: turn for name, turn in turns.items() if name == kept or name not in ropes}


def _is_exact(case: Case) -> bool:
    return case.verdict.outcome is Outcome.EXACT
