"""Compares a miniature with Transformers, and tries the remedies if vLLM's own model fails."""

import inspect
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from msgspec.structs import replace
from prometheus_client import CollectorRegistry
from transformers.utils import logging as transformers_log
from vllm.config import model as model_config
from vllm.model_executor.model_loader.utils import get_model_cls

from adapter_commons.errors import OverflowedError, StartupError
from adapter_server.bridge.engine_log import explaining_failures, without_warnings
from adapter_server.bridge.frontend.proving.setting import Setting
from adapter_server.bridge.frontend.proving.trial import Referee, Trial
from adapter_server.bridge.frontend.startup.engine import Step, start
from adapter_server.bridge.frontend.startup.model import in_one_line
from adapter_server.proof.miniature import IncomparableError, Miniature
from adapter_server.proof.subjects import Subject
from adapter_server.proof.switches import NO_ARITHMETIC, is_read_by_transformers
from adapter_server.proof.verdict import Outcome, Remedy, Verdict

# Transformers reads these in the code that all its models share.
_COMMON_KEYS = re.compile(
    r"rope_(theta|scaling|parameters)|tie_word_embeddings|is_causal|.*max_position_embeddings"
)
# vLLM needs these to build what Transformers has built in, such as a kind of router.
_LAYOUT_KEYS = re.compile(r".*(scor|rout|topk|group|expert|moe|dense|qk_norm|_dim).*")


def _as_made(subject: Subject, _: Miniature) -> Subject:
    return subject


async def compare(setting: Setting, step: Step, referee: Referee = _as_made) -> Verdict:
    """Rounding to few bits hides small faults, so a run in a finer dtype comes first."""
    finer = await compare_once(setting.finer, step, referee) if setting.finer else None
    return await compare_once(setting, step, referee, finer)


async def compare_once(
    setting: Setting, step: Step, referee: Referee = _as_made, finer: Verdict | None = None
) -> Verdict:
    """`finer` decides the remedy, unless the model cannot run in that dtype."""
    if finer and finer.outcome is Outcome.WRONG:
        return finer
    finer = finer if finer and finer.outcome is Outcome.EXACT else None
    dtype = str(setting.config.dtype).removeprefix("torch.")
    with TemporaryDirectory(prefix="adapter-server-proof-") as folder, _quietly():
        try:
            with step(f"Comparing a miniature of this model with Transformers in {dtype}, once"):
                miniature = _build(setting, Path(folder, "miniature"))
                first = await _attempt(
                    setting, miniature, finer.remedy if finer else Remedy(), referee
                )
        except IncomparableError as error:
            return Verdict(Outcome.INCOMPARABLE, in_one_line(error))
        if finer and finer.remedy and first.outcome is Outcome.EXACT:
            return replace(first, cause=finer.cause, remedy=finer.remedy)
        is_settled = first.outcome is Outcome.EXACT or (finer and finer.remedy)
        for remedy in () if is_settled else _remedies(setting):
            with step(f"That failed. Comparing again while vLLM {remedy}"):
                verdict = await _attempt(setting, miniature, remedy, referee)
            if verdict.outcome is Outcome.EXACT:
                return replace(verdict, cause=first.cause, remedy=remedy)
    return first


def _build(setting: Setting, folder: Path) -> Miniature:
    try:
        miniature = Miniature(setting.design, folder)
        assert miniature.linear_layers, "it has no linear layers"
    except Exception as error:  # Each model fails in its own way.
        cause = f"{type(error).__name__}: {error}"
        raise IncomparableError(f"Transformers cannot run its miniature ({cause})") from error
    return miniature


async def _attempt(
    setting: Setting, miniature: Miniature, remedy: Remedy, referee: Referee
) -> Verdict:
    scratch = Path(mkdtemp(dir=miniature.folder.parent))
    args = setting.for_miniature(miniature.folder, scratch / "store")

    async def assumed(*_: Any) -> Verdict:
        return Verdict(Outcome.EXACT, remedy=remedy)

    try:
        with explaining_failures():
            async with AsyncExitStack() as stack:
                running = await start(
                    args,
                    stack,
                    CollectorRegistry(),
                    lambda _: nullcontext(),
                    assumed,
                    is_server=False,
                )
                return await Trial(running, setting, miniature).run(scratch, referee)
    except OverflowedError:
        return Verdict(Outcome.WRONG, "its logits are not finite, and those of Transformers are")
    except StartupError as error:
        return Verdict(Outcome.REFUSED, str(error).replace(repr(args.model), "the model"))
    except Exception as error:  # Each model fails in its own way.
        cause = f"{type(error).__name__}: {in_one_line(error)}"
        return Verdict(Outcome.INCOMPARABLE, f"the comparison fails with {cause}")


def _remedies(setting: Setting) -> Iterator[Remedy]:
    """The cheaper first. A user who has chosen an implementation keeps it."""
    if hidden := _keys_of_vllm_alone(setting):
        yield Remedy(hidden)
    config = setting.config
    # vLLM can give Transformers' code a cache for attention only, and no other state.
    has_state = config.is_hybrid or config.is_attention_free
    # Transformers' code would also take over the images, which no proof covers.
    has_state |= config.is_multimodal_model
    is_possible = setting.design.model_class.is_backend_compatible() and not has_state
    if is_possible and config.model_impl == "auto" and not config.using_transformers_backend():
        yield Remedy(hidden, uses_transformers=True)


def _keys_of_vllm_alone(setting: Setting) -> tuple[str, ...]:
    design = setting.design
    text = design.config.get_text_config().to_dict()
    values = text | (text.get("rope_parameters") or {})
    modules = {sys.modules[each.__module__] for each in get_model_cls(setting.config).__mro__}
    modules = {each for each in modules if each.__name__.startswith("vllm.")} | {model_config}
    named = {*re.findall(r"\w+", "".join(map(inspect.getsource, modules))), "partial_rotary_factor"}
    keys = (key for key in (*text, "partial_rotary_factor") if values.get(key) is not None)
    harmless = (NO_ARITHMETIC, _COMMON_KEYS, _LAYOUT_KEYS)
    suspects = (k for k in named.intersection(keys) if not any(p.fullmatch(k) for p in harmless))
    return tuple(sorted(key for key in suspects if not is_read_by_transformers(key, design)))


@contextmanager
def _quietly() -> Iterator[None]:
    """The miniature's progress bars, events and warnings would pass for the real model's."""
    had_bars = transformers_log.is_progress_bar_enabled()
    verbosity = transformers_log.get_verbosity()
    events = logging.getLogger("adapter_server")
    level = events.level
    transformers_log.disable_progress_bar()
    transformers_log.set_verbosity_error()
    events.setLevel(logging.ERROR)
    try:
        with without_warnings(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        events.setLevel(level)
        transformers_log.set_verbosity(verbosity)
        if had_bars:
            transformers_log.enable_progress_bar()
