"""What the endpoint picker reads from `/metrics`."""

from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from tests.support.loads import PROMPT, load, unload
from tests.support.server import wait_until


def scrape(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    return {family.name: family.samples for family in families}


def names(samples, label):
    (only,) = samples["vllm:lora_requests_info"]
    return set(filter(None, only.labels[f"{label}_lora_adapters"].split(",")))


def test_even_a_rapid_scraper_sees_the_names_and_the_queue_as_they_are(server, llama_zoo):
    models = [f"lora-{at}" for at in range(7)]
    for model in models:
        load(server, model, llama_zoo.save_lora(model)).raise_for_status()
    load(server, "soft", llama_zoo.prompts["short"]).raise_for_status()
    server.complete("lora-0+soft", PROMPT)
    for _ in range(30):
        samples = scrape(server)
    assert (names(samples, "running"), names(samples, "waiting")) == (
        {*models, "soft", "lora-0+soft"},
        set(),
    )

    def waiting():
        # Or the server would end the pause by itself.
        server.post("/pause?mode=keep&clear_cache=false")
        return scrape(server)["vllm:num_requests_waiting"][0].value

    with ThreadPoolExecutor(8) as pool, server.paused():
        for model in models[:6]:
            pool.submit(server.complete, model, PROMPT)
        wait_until(lambda: waiting() == 6)
        for _ in range(2):
            pool.submit(server.complete, models[6], PROMPT)
        wait_until(lambda: waiting() == 8)
        assert names(scrape(server), "waiting") == {models[6]}
    for model in (*models, "soft"):
        unload(server, model).raise_for_status()
    assert names(scrape(server), "running") == set()
