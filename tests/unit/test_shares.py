"""The policy by which tenants share a step, against a model of the engine."""

import random

import pytest

from adapter_commons.admission.shares import Load, Sequence, Shares, StepRoom, equal_shares

SEATS, LORAS, CHUNK, CACHE = 8, 3, 64, 4000


class Engine:
    """It admits and reads in order, as vLLM does. A sequence's `request` is its steps to go."""

    def __init__(self, decodes=SEATS):
        self.steps, self.decodes = 0, decodes
        self.shares, self.loads = Shares(), {tenant: Load() for tenant in "abc"}

    def add(self, tenant, tokens, steps=10**6, lora=0):
        self.loads[tenant].waiting.append(sequence := Sequence(tokens, tokens, lora, request=steps))
        return sequence

    @property
    def running(self):
        return [each for load in self.loads.values() for each in load.running]

    def step(self):
        self.steps += 1

        def free():
            return CACHE - sum(each.tokens for each in self.running)

        owners = {
            each: load for load in self.loads.values() for each in load.running + load.waiting
        }
        copies = {t: Load([*load.running], [*load.waiting]) for t, load in self.loads.items()}
        room = StepRoom(SEATS, LORAS, CHUNK, free(), self.decodes)
        plan, left = self.shares.plan(copies, room, self.steps), CHUNK
        for each in plan.pushed_out:
            owners[each].running.remove(each)
            owners[each].waiting.insert(0, each)
            each.unread = each.tokens
            assert owners[each].running
        for each in [*self.running, *plan.offered]:
            if each in plan.offered:
                if not left or len(self.running) == SEATS or each.tokens > free():
                    break
                owners[each].waiting.remove(each)
                owners[each].running.append(each)
            if each not in plan.resting:
                read = min(each.unread, left)
                each.unread, left = each.unread - read, left - read
                each.request -= not each.unread
        assert len({each.lora for each in self.running} - {0}) <= LORAS
        for load in self.loads.values():
            load.running = [each for each in load.running if each.request > 0]


def test_what_one_tenant_leaves_goes_to_the_others():
    assert equal_shares({"a": 100, "b": 1, "c": 100}, 8) == {"a": 4, "b": 1, "c": 3}
    assert equal_shares({"a": 5, "b": 5, "c": 5}, 2) == {"a": 1, "b": 1, "c": 0}


@pytest.mark.parametrize(
    "flood",
    [
        [{"tokens": 4}] * 100,
        [{"tokens": 2000, "steps": 1}] * 100,
        [{"tokens": 1000}] * 8,
        [{"tokens": 4, "lora": 1 + at % LORAS} for at in range(6)],
    ],
    ids=["seats", "prompt tokens", "cache", "slots"],
)
def test_a_newcomer_is_read_in_its_first_step_whatever_a_flood_holds(flood):
    engine = Engine()
    for sequence in flood:
        engine.add("a", **sequence)
    for _ in range(70):
        engine.step()
    newcomer = engine.add("b", 30, lora=9)
    engine.step()
    assert newcomer.unread == 0


def test_a_full_batch_sits_out_a_newcomers_step_but_at_most_every_other():
    engine = Engine()
    flood = [engine.add("a", 4, steps=100) for _ in range(SEATS - 1)]
    engine.step()
    for _ in range(10):
        engine.add("b", 4, steps=1)
        engine.step()
    assert {each.request for each in flood} == {100 - 1 - 5}


def test_a_batch_too_slow_for_one_step_decodes_in_turns_and_a_small_tenant_in_every_step():
    engine = Engine()
    flood = [engine.add("a", 4, steps=100) for _ in range(6)]
    small = engine.add("b", 4, steps=100)
    engine.step()
    engine.decodes = 3
    for _ in range(30):
        engine.step()
    assert ({each.request for each in flood}, small.request) == ({100 - 1 - 10}, 100 - 1 - 30)


def test_a_prompt_that_cannot_fit_pushes_nothing_out_and_holds_up_no_small_one():
    engine = Engine()
    running = [engine.add("a", 900) for _ in range(4)]
    for _ in range(60):
        engine.step()
    engine.add("b", 2000).is_overdue = True
    engine.step()
    small = engine.add("c", 5, steps=1)
    engine.step()
    assert (engine.running, small.request) == (running, 0)


def test_two_floods_end_with_equal_seats_and_a_lone_one_with_all():
    engine = Engine()
    for tenant, seats in (("a", [8, 0]), ("b", [4, 4])):
        for _ in range(20):
            engine.add(tenant, 20)
        for _ in range(10):
            engine.step()
        assert [len(engine.loads[each].running) for each in "ab"] == seats


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_ends(seed):
    engine, dice = Engine(decodes=1 + seed % SEATS), random.Random(seed)
    for _ in range(60):
        size, lora = dice.choice((5, 5, 100, 1500, CACHE)), dice.randrange(6)
        engine.add(dice.choice("abc"), size, dice.randint(1, 20), lora).is_overdue = seed % 2
        engine.step()
    for _ in range(5000):
        engine.step()
    assert all(load == Load() for load in engine.loads.values())
