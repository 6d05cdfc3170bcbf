"""Asks a miniature's engine for answers with each kind of adapter, and has them judged."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import load
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_server.bridge.frontend.offline.batch import Item, run_batch
from adapter_server.bridge.frontend.proving.setting import Setting
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.proof import layers
from adapter_server.proof.comparison import Answer, Gap, widest_gap
from adapter_server.proof.miniature import Miniature, shallow_copy
from adapter_server.proof.shrinking import TEXT_TOKENS
from adapter_server.proof.subjects import BASE, Forward, Maker, Subject, What
from adapter_server.proof.verdict import Outcome, Verdict

# May put another reference in the place of a subject's own.
Referee = Callable[[Subject, Miniature], Subject]
_RANK, _VIRTUAL_TOKENS, _PROMPT_TOKENS, _NEW_TOKENS, _CANDIDATES = 4, 5, 144, 9, 3
# The short prompt passes the miniature's windows, and ends within its first trained length.
_CACHED_TOKENS, _FRESH_TOKENS = 36, 12


@dataclass(frozen=True)
class _Entrant:
    what: What
    exact: Forward
    rounded: Forward | None

    @property
    def model(self) -> str | None:
        return None if self.what is What.BASE else self.what.name.lower()


class Trial:
    def __init__(self, running: Running, setting: Setting, miniature: Miniature) -> None:
        self._running, self._setting, self._miniature = running, setting, miniature
        self._refused = dict(setting.off)
        if not running.base.checkpoint.experts:
            self._refused.pop(What.EXPERTS, None)
        self._bypassed: set[str] = set()
        dtype = miniature.design.dtype
        # A GPU multiplies float32 numbers with as few bits as float16 has.
        if dtype == torch.float32 and not current_platform.is_cpu():
            dtype = torch.float16
        self._rounded = None if dtype == torch.float32 else miniature.loaded(dtype)

    async def run(self, scratch: Path, referee: Referee) -> Verdict:
        entrants = [self._entrant(BASE)]
        subjects = [referee(each, self._miniature) for each in await self._subjects(scratch)]
        for subject in subjects:
            assert subject.folder
            try:
                await self._running.manager.changes.add(subject.what.name.lower(), subject.folder)
                entrants.append(self._entrant(subject))
            except AdapterError as error:
                self._refused[subject.what] = str(error).partition("is refused: ")[2] or str(error)
        gaps = await self._round(entrants, 0)
        # A near tie between experts can spoil a few answers. A fault shows in other rounds too.
        if 0 < sum(gap.excess > 1 for gap in gaps) < max(len(gaps), 3):
            rounds = zip(
                await self._round(entrants, 1), await self._round(entrants, 2), strict=True
            )
            gaps = [max(pair, key=lambda gap: gap.excess) for pair in rounds]
        results = dict(zip(entrants, gaps, strict=True))
        verdict = Verdict(
            Outcome.EXACT,
            compared={
                e.what.value: round(g.excess, 2) for e, g in results.items() if g.excess <= 1
            },
            refused={what.value: reason for what, reason in self._refused.items()},
            without_peft={s.what.value: s.peft_failure for s in subjects if s.peft_failure},
            bypassed=tuple(sorted(self._bypassed)),
        )
        for entrant, gap in results.items():
            if gap.excess > 1:
                layer = await self._first_layer(entrant, gap.prompt)
                cause = (
                    f"with {entrant.what}, its logprobs are {gap.size:.2g} off when {gap.where}, "
                    f"and the limit is {gap.limit:.2g}; {layer}"
                )
                return replace(verdict, outcome=Outcome.WRONG, cause=cause)
        return verdict

    async def _subjects(self, scratch: Path) -> list[Subject]:
        miniature, base = self._miniature, self._running.base
        rank = min(_RANK, self._setting.limits.rooms[Kind.LORA].slot_size)
        maker = Maker(miniature.model, scratch, rank, _VIRTUAL_TOKENS)
        experts = base.checkpoint.experts
        offered = await self._running.workers.adaptable_shapes(
            [*miniature.linear_layers, *miniature.ends]
        )
        inner = [name for name in miniature.linear_layers if name in offered]
        ends = [name for name in miniature.ends if name in offered]
        if What.LORA not in self._refused:
            self._bypassed = {
                name.rpartition(".")[2]
                for name in (*miniature.linear_layers, *miniature.ends)
                if name not in offered
            }
        makers: dict[What, Callable[[], Subject] | None] = {
            What.LORA: (lambda: maker.lora(What.LORA, inner)) if inner else None,
            What.DORA: (lambda: maker.lora(What.DORA, inner)) if inner else None,
            What.ENDS: (lambda: maker.lora(What.ENDS, ends)) if ends else None,
            What.EXPERTS: (lambda: maker.experts(experts)) if experts else None,
            What.SOFT_PROMPT: maker.soft_prompt,
            What.PREFIX: lambda: maker.prefix(base.cache_shape),
        }
        return [make() for what, make in makers.items() if make and what not in self._refused]

    def _entrant(self, subject: Subject) -> _Entrant:
        rounded = self._rounded and subject.adapt(shallow_copy(self._rounded))
        return _Entrant(subject.what, subject.adapt(shallow_copy(self._miniature.model)), rounded)

    async def _round(self, entrants: Sequence[_Entrant], seed: int) -> list[Gap]:
        """All in one batch. Then each alone, on a short prompt that begins in the cache."""
        prompts = [self._prompt(f"{seed} {at}")[at:] for at in range(len(entrants))]
        mixed = await self._ask(list(zip(entrants, prompts, strict=True)), is_alone=False)
        gaps = []
        for entrant, prompt, answer in zip(entrants, prompts, mixed, strict=True):
            alone = await self._ask(
                [(entrant, prompt[:_CACHED_TOKENS] + prompt[-_FRESH_TOKENS:])], is_alone=True
            )
            gaps.append(widest_gap([answer, *alone], entrant.exact, entrant.rounded))
        return gaps

    def _prompt(self, seed: str) -> list[int]:
        room = self._miniature.design.context - _VIRTUAL_TOKENS - _NEW_TOKENS
        return random.Random(seed).choices(self._tokens, k=min(room, _PROMPT_TOKENS))

    @property
    def _tokens(self) -> range:
        """Special tokens, such as an image's, lie outside."""
        return range(16, min(self._running.base.vocabulary, TEXT_TOKENS))

    async def _ask(
        self, questions: Sequence[tuple[_Entrant, list[int]]], *, is_alone: bool
    ) -> list[Answer]:
        params = SamplingParams(
            temperature=0,
            max_tokens=_NEW_TOKENS,
            ignore_eos=True,
            detokenize=False,
            logprobs=_CANDIDATES,
            allowed_token_ids=list(self._tokens),
            # Without them, a request takes the engine's shortcuts.
            prompt_logprobs=None if is_alone else _CANDIDATES,
        )
        items = [
            Item({"type": "token", "prompt_token_ids": prompt}, params, entrant.model, None, None)
            for entrant, prompt in questions
        ]
        answers = []
        for output in await run_batch(self._running, items, use_tqdm=False):
            (choice,) = output.outputs
            rows = [*(output.prompt_logprobs or [None])[1:], *choice.logprobs]
            logprobs = [{token: each.logprob for token, each in row.items()} for row in rows]
            tokens = [*output.prompt_token_ids, *choice.token_ids]
            answers.append(Answer(tokens, len(choice.token_ids), logprobs, is_alone))
        return answers

    async def _first_layer(self, entrant: _Entrant, prompt: list[int]) -> str:
        engine = self._running.workers.engine
        await engine.collective_rpc("record_layers")
        await self._ask([(entrant, prompt)], is_alone=False)
        served = load((await engine.collective_rpc("recorded_layers"))[0])
        exact, *rounded = _recorded(entrant, prompt)
        if layer := layers.first_difference(served, exact, rounded[0] if rounded else None):
            return f"the first layer that differs is {layer}"
        return (
            "each layer agrees on a single prompt, so the first that differs is the output head, "
            "or the fault lies in decoding, batching or compiled code"
        )


@torch.no_grad()
def _recorded(entrant: _Entrant, prompt: list[int]) -> Iterator[layers.Outputs]:
    for forward in filter(None, (entrant.exact, entrant.rounded)):
        with layers.recording(forward.model) as outputs:
            forward(prompt)
        yield outputs
