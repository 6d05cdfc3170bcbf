"""Shares an engine's step among tenants: its seats, its prompt tokens, its KV cache and its slots.

Tenants take turns to lead a step. The leader's prompts go first, and it may push out sequences of
a tenant that holds more than it does. A tenant's last running sequence is never pushed out.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any


@dataclass(eq=False, slots=True)
class Sequence:
    # The tokens that it has in the KV cache once its prompt is read, and how many are still unread.
    tokens: int
    unread: int
    # 0 for none.
    lora: int = 0
    # Whether it has waited so long that smaller ones must stop overtaking it.
    is_overdue: bool = False
    request: Any = None


@dataclass
class Load:
    """Of one tenant."""

    running: list[Sequence] = field(default_factory=list)
    waiting: list[Sequence] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.running)

    @property
    def loras(self) -> set[int]:
        return {each.lora for each in self.running} - {0}


@dataclass(frozen=True)
class StepRoom:
    seats: int
    loras: int
    # How many prompt tokens the step reads, and how many more tokens the KV cache can take.
    prompt_tokens: int
    free_tokens: int
    # How many sequences it can decode and still be short.
    decodes: int


@dataclass
class Plan:
    # Running sequences that go back to the queue, and others that sit this step out.
    pushed_out: list[Sequence] = field(default_factory=list)
    resting: list[Sequence] = field(default_factory=list)
    # The waiting sequences that may start, in order.
    offered: list[Sequence] = field(default_factory=list)


def equal_shares(demands: Mapping[str, int], capacity: int) -> dict[str, int]:
    """What one leaves of an equal share goes to the others. The first get what does not divide."""
    shares, hungry = dict.fromkeys(demands, 0), [t for t, wanted in demands.items() if wanted]
    while hungry and capacity:
        part = max(capacity // len(hungry), 1)
        for tenant in hungry[:capacity]:
            given = min(part, demands[tenant] - shares[tenant])
            shares[tenant] += given
            capacity -= given
        hungry = [tenant for tenant in hungry if shares[tenant] < demands[tenant]]
    return shares


class Shares:
    def __init__(self) -> None:
        self._rested_at = -1
        self._led_at: dict[str, int] = {}
        self._next_to_decode = Counter[str]()

    def plan(self, loads: Mapping[str, Load], room: StepRoom, number: int) -> Plan:
        """For the step of that `number`. It takes what it pushes out from `loads`."""
        may_rest = number > self._rested_at + 1
        order = sorted(loads, key=lambda tenant: self._led_at.get(tenant, 0))
        step = _Step({tenant: loads[tenant] for tenant in order}, room, may_rest=may_rest)
        if (leader := next(filter(step.has_work, order), None)) is not None and step.lead(leader):
            self._led_at[leader] = number
        if any(not each.unread for each in step.plan.resting):
            self._rested_at = number
        self._take_turns_to_decode(loads, room.decodes, step.plan)
        return step.plan

    def _take_turns_to_decode(self, loads: Mapping[str, Load], most: int, plan: Plan) -> None:
        resting = set(plan.resting)
        ready = {
            tenant: [each for each in load.running if not each.unread and each not in resting]
            for tenant, load in loads.items()
        }
        shares = equal_shares({tenant: len(own) for tenant, own in ready.items()}, most)
        for tenant, own in ready.items():
            if (share := max(shares[tenant], 1)) < len(own):
                start = self._next_to_decode[tenant] % len(own)
                plan.resting += (own[start:] + own[:start])[share:]
                self._next_to_decode[tenant] = start + share


class _Step:
    def __init__(self, loads: Mapping[str, Load], room: StepRoom, *, may_rest: bool) -> None:
        self.plan, self._loads, self._room = Plan(), loads, room
        self._may_rest = may_rest
        self._free_tokens = room.free_tokens
        by_holding = sorted(loads, key=lambda tenant: -len(loads[tenant].running))
        demands = {t: len(loads[t].running) + len(loads[t].waiting) for t in by_holding}
        self._seats = equal_shares(demands, room.seats)

    def has_work(self, tenant: str) -> bool:
        return bool(self._reading(tenant) or self._entitled(tenant))

    def lead(self, leader: str) -> bool:
        """False if the leader must lead the next step too."""
        load, entitled = self._loads[leader], self._entitled(leader)
        has_slot = not entitled or self._free_a_slot(load, entitled[0].lora)
        fits = not entitled or (has_slot and self._free_cache(load, entitled[0].tokens))
        if not (fits or load.running) and entitled[0].is_overdue:
            self._hold_back_others(leader, has_slot=has_slot)
            self._offer(leader, entitled)
            return False
        if fits and entitled:
            self._free_seats(entitled)
        left = self._room.prompt_tokens - self._offer(leader, entitled)
        # Another's full batch would make a short prompt's step several times as long. It sits out
        # at most every other step.
        is_short = self._may_rest and fits and left > 0
        full = min(self._room.seats // 2, self._room.decodes)
        for tenant, other in self._loads.items():
            if tenant == leader:
                continue
            reading, entitled = self._reading(tenant), self._entitled(tenant)
            if is_short and len(other.running) > full:
                self.plan.resting += other.running
            elif sum(each.unread for each in (*reading, *entitled)) <= left:
                left -= self._offer(tenant, entitled)
            else:
                self.plan.resting += reading
        return True

    def _reading(self, tenant: str) -> list[Sequence]:
        return [each for each in self._loads[tenant].running if each.unread]

    def _entitled(self, tenant: str) -> list[Sequence]:
        load = self._loads[tenant]
        return load.waiting[: max(self._seats[tenant] - len(load.running), 0)]

    def _loras_in_use(self) -> set[int]:
        running = (each for load in self._loads.values() for each in load.running)
        return {each.lora for each in (*running, *self.plan.offered)} - {0}

    def _offer(self, tenant: str, entitled: list[Sequence]) -> int:
        """Returns the tenant's prompt tokens in this step.

        Once one lacks a slot, its later LoRAs wait too, so that one of its slots comes free.
        """
        loras, is_blocked = self._loras_in_use() if entitled else set(), False
        unread = sum(each.unread for each in self._reading(tenant))
        for each in entitled:
            is_blocked |= len((loras | {each.lora}) - {0}) > self._room.loras
            if not (each.lora and is_blocked):
                loras.add(each.lora)
                self.plan.offered.append(each)
                unread += each.unread
        return unread

    def _hold_back_others(self, leader: str, *, has_slot: bool) -> None:
        """Until the leader has room, only what leaves it the room that it lacks may start."""
        cache = self._free_tokens + sum(load.tokens for load in self._loads.values())
        for tenant, load in self._loads.items():
            entitled = [] if tenant == leader else self._entitled(tenant)
            if not has_slot:
                self._offer(tenant, [each for each in entitled if not each.lora])
                continue
            within = cache // len(self._loads) - load.tokens
            sums = accumulate(map(_size, entitled))
            self._offer(tenant, entitled[: sum(total <= within for total in sums)])

    def _free_seats(self, entitled: list[Sequence]) -> None:
        """For as many as this step can read."""
        left, starting = self._room.prompt_tokens, 0
        while starting < len(entitled) and left > 0:
            left -= entitled[starting].unread
            starting += 1
        while sum(len(load.running) for load in self._loads.values()) + starting > self._room.seats:
            over = max(self._loads, key=lambda t: len(self._loads[t].running) - self._seats[t])
            self._push_out(self._loads[over], min(self._loads[over].running, key=_size))

    def _free_cache(self, own: Load, wanted: int) -> bool:
        """It pushes nothing out unless that makes enough room."""
        if (lacking := wanted - self._free_tokens) <= 0:
            return True
        victims = []
        for load in sorted(self._loads.values(), key=lambda load: -load.tokens):
            spare = load.tokens - own.tokens - wanted
            for each in sorted(load.running, key=_size):
                if lacking > 0 and each.tokens <= spare:
                    victims.append((load, each))
                    spare, lacking = spare - each.tokens, lacking - each.tokens
        for victim in victims if lacking <= 0 else ():
            self._push_out(*victim)
        return lacking <= 0

    def _free_a_slot(self, own: Load, lora: int) -> bool:
        if len((self._loras_in_use() | {lora}) - {0}) <= self._room.loras:
            return True
        richest = max(self._loads.values(), key=lambda load: len(load.loras))
        others = (load.loras for load in self._loads.values() if load is not richest)
        alone, sizes = richest.loras.difference(*others), Counter[int]()
        if not alone or len(richest.loras) < len(own.loras) + 2:
            return False
        for each in richest.running:
            sizes[each.lora] += each.tokens
        cheapest = min(alone, key=sizes.__getitem__)
        for each in [each for each in richest.running if each.lora == cheapest]:
            self._push_out(richest, each)
        return True

    def _push_out(self, load: Load, sequence: Sequence) -> None:
        load.running.remove(sequence)
        # It goes first when its tenant has room again, so nothing of that tenant starts now.
        load.waiting.clear()
        self._free_tokens += sequence.tokens
        self.plan.pushed_out.append(sequence)


def _size(sequence: Sequence) -> int:
    return sequence.tokens
