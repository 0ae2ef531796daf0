"""A user's KV connector, which says that a request's first tokens came from elsewhere. It moves no KV."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Pretender(KVConnectorBase_V1):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return max((request.kv_transfer_params or {}).get("loaded", 0) - num_computed_tokens, 0), False

    def build_connector_meta(self, scheduler_output):
        return Metadata()

    def _nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


class Metadata(KVConnectorMetadata):
    pass
