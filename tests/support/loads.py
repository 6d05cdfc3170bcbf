"""vLLM's routes for LoRAs, as trainers and operators call them."""

from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens

PROMPT = random_tokens("loads", 70)


def load(server, name, folder, route="/v1/load_lora_adapter"):
    return server.http.post(route, json={"lora_name": name, "lora_path": str(folder)})


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def listed(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def is_right(zoo, source, reply):
    return gap_to_peft(zoo, source, PROMPT, reply["choices"][0]) <= TOLERANCES["float32"]
