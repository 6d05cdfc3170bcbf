"""A user's own KV connectors."""

import json

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


def own_connector(name, keys, **extra):
    """The flags for one of this module's."""
    settings = {"kv_connector": name, "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    settings["kv_connector_extra_config"] = {"adapter_server_keys": keys, **extra}
    return ["--kv-transfer-config", json.dumps(settings)]


class FileConnector(ExampleConnector):
    """vLLM's example, whose keys have a prompt's tokens and no salt. A prompt must fit one step."""


class IdleConnector(KVConnectorBase_V1):
    """It never has anything to offer."""

    def get_num_new_matched_tokens(self, request, cached_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def update_state_after_alloc(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc


class LayerwiseConnector(IdleConnector):
    """It says which layers it could save."""

    def save_kv_layer(self, layer_name, *_, **__):
        print(f"could save {layer_name}", flush=True)
