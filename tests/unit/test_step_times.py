"""How many sequences a short step decodes, against a model of a step's cost."""

import pytest

from adapter_commons.admission.steps import StepTimes

FIXED = 0.01


def _run(times, running, each, steps=6, now=0.0):
    """Returns the time at the end, and the seconds of the last step."""
    for _ in range(steps):
        decodes = min(running, times.decodes)
        seconds = FIXED + decodes * each
        times.note(now, now := now + seconds, decodes, reads_prompts=False)
    return now, seconds


@pytest.fixture
def times():
    times = StepTimes()
    times.note(-1, FIXED - 1, 1, reads_prompts=True)
    return times


def test_a_batch_that_is_quick_stays_whole(times):
    _run(times, 256, FIXED / 100)
    assert times.decodes >= 256


def test_a_slow_batch_is_cut_to_short_steps_and_grows_again_once_it_is_cheap(times):
    now, seconds = _run(times, 256, FIXED / 4)
    assert 5 * FIXED < seconds <= 6.01 * FIXED
    _run(times, 256, FIXED / 100, now=now)
    assert times.decodes >= 256


def test_the_time_for_a_prompt_is_not_laid_to_the_sequences_beside_it(times):
    times.note(0, 100 * FIXED, 64, reads_prompts=True)
    assert times.decodes >= 256


def test_two_results_that_are_read_at_once_do_not_pass_for_a_quick_step(times):
    times.note(0, 2 * FIXED, 1, reads_prompts=False)
    times.note(FIXED, 2.001 * FIXED, 1, reads_prompts=False)
    _run(times, 256, FIXED / 100, now=1)
    assert times.decodes >= 256
