"""A tenant's way to a slot while another tenant holds them all."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapter_commons.admission.queue import PRESENT_SECONDS
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.server import wait_until
from tests.tenants.test_fairness import GREEDY, LONG, running


@pytest.mark.slow
def test_a_newcomer_gets_a_slot_although_a_flood_holds_all(
    server, admin, new_tenant, acme, llama_zoo
):
    slots = next(kind.slots for kind in admin.list_slots().data if kind.kind == "lora")
    hog, prompt = new_tenant("hog"), random_tokens("slots", 8)
    hog.client.add_adapter("hog/a", llama_zoo.loras["wide"])
    names = [f"hog/{at}" for at in range(slots)]
    for at, name in enumerate(names):
        hog.client.merge_adapters(name, {"hog/a": 1 + (at + 1) / 64}, warm=True)
    # Until then, slots are kept free for the tenants of earlier tests. Usually this file is first.
    if admin.list_usage():
        time.sleep(PRESENT_SECONDS)

    def text_of(name):
        return hog.ask(name, prompt, max_tokens=LONG, **GREEDY).json()["choices"][0]["text"]

    with ThreadPoolExecutor(slots) as pool:
        with server.paused():
            floods = [pool.submit(text_of, name) for name in names]
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == slots)
        wait_until(lambda: running(server) == slots)
        calm = acme.ask("acme/bot", prompt, **GREEDY).json()["choices"][0]
        assert not any(each.done() for each in floods)
        assert [each.result() for each in floods] == list(pool.map(text_of, names))
    assert gap_to_peft(llama_zoo, "qv", prompt, calm) <= TOLERANCES["float32"]
