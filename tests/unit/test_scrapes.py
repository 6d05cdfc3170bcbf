import asyncio
from types import SimpleNamespace

import pytest

from adapter_server.http import picker


@pytest.mark.parametrize(("seconds_apart", "is_cheap"), [(0.05, True), (0.5, True), (1, False)])
def test_a_picker_gets_the_cheap_page_even_if_whole_ones_hold_it_up(
    monkeypatch, seconds_apart, is_cheap
):
    async def scrape_often():
        scrapes = picker.Scrapes(SimpleNamespace(refresh=lambda: None), lambda: asyncio.sleep(0))
        answers = []
        for _ in range(30):
            clock.now += seconds_apart
            answers.append(await scrapes.answer({"query_string": b"", "headers": []}))
            await (scrapes._renewing or asyncio.sleep(0))
        return answers

    clock = SimpleNamespace(now=100, monotonic=lambda: clock.now)
    monkeypatch.setattr(picker, "time", clock)
    answers = asyncio.run(scrape_often())
    assert not any(answers[:20])
    assert [answer is not None for answer in answers[21:]] == [is_cheap] * 9
