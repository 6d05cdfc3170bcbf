from fastapi import FastAPI
from fastapi.testclient import TestClient

from adapter_server.bridge.frontend.http.app import close_unlisted_routes


def test_a_new_route_stays_closed_even_where_a_listed_one_has_a_path_that_fits():
    app = FastAPI()
    for path in ("/v1/models", "/v1/models/export", "/v2/new"):
        app.get(path)(lambda: "open")

    close_unlisted_routes(app)

    client = TestClient(app)
    assert client.get("/v1/models").json() == "open"
    for reply in map(client.get, ("/v1/models/export", "/v2/new")):
        assert (reply.status_code, "may ignore adapters" in reply.text) == (404, True)
