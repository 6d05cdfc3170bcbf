from fastapi import FastAPI
from fastapi.testclient import TestClient

from adapter_server.bridge.frontend.http.app import _close_unknown_routes


def test_a_route_that_a_new_vllm_adds_stays_closed():
    app = FastAPI()
    for path, module in [("/v1/completions", "vllm.a"), ("/v2/new", "vllm.b"), ("/own", "plugin")]:

        def answer():
            return "open"

        answer.__module__ = module
        app.post(path)(answer)

    _close_unknown_routes(app)

    client = TestClient(app)
    assert client.post("/v1/completions").json() == client.post("/own").json() == "open"
    reply = client.post("/v2/new")
    assert (reply.status_code, "may ignore adapters" in reply.text) == (403, True)
