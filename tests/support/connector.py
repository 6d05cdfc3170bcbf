"""A user's own KV connector, which never has anything to offer."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


class IdleConnector(KVConnectorBase_V1):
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
