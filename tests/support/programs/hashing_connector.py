"""Our connector, which also appends hashes of each request's pages to the file $PAGE_HASHES.

It finds the pages through vLLM's own tensors and block lists, and not through kvtransfer's layout.
"""

import hashlib
import json
import os

import torch
from kvtransfer.vllm import KvTransferConnector


class HashingConnector(KvTransferConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.new_blocks, self.loading = [], {}

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.new_blocks.append(("loaded", request.request_id, blocks.get_block_ids()))
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def request_finished_all_groups(self, request, block_ids):
        is_lent, params = super().request_finished_all_groups(request, block_ids)
        if is_lent:
            self.new_blocks.append(("lent", request.request_id, block_ids))
        return is_lent, params

    def build_connector_meta(self, scheduler_output):
        metadata = super().build_connector_meta(scheduler_output)
        metadata.json = json.dumps([metadata.json, self.new_blocks])
        self.new_blocks = []
        return metadata

    def register_kv_caches(self, kv_caches):
        self.caches = kv_caches
        super().register_kv_caches(kv_caches)

    def bind_connector_metadata(self, metadata):
        commands, new_blocks = json.loads(metadata.json)
        for side, request_id, block_ids in new_blocks:
            if side == "lent":
                self.write_hashes(side, block_ids)
            else:
                self.loading[request_id] = block_ids
        super().bind_connector_metadata(type(metadata)(commands))

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        for request_id in results.finished_recving:
            self.write_hashes("loaded", self.loading.pop(request_id))
        return results

    def write_hashes(self, side, block_ids):
        def hash_of(page):
            data = page.contiguous().view(torch.uint8).numpy().tobytes()
            return hashlib.sha256(data).hexdigest() if any(data) else "zeros"

        pages = {
            layer: [hash_of(self.caches[layer][block]) for block in blocks if block]
            for group, blocks in zip(self._kv_cache_config.kv_cache_groups, block_ids, strict=True)
            for layer in group.layer_names
        }
        with open(os.environ["PAGE_HASHES"], "a") as file:
            file.write(json.dumps([side, pages]) + "\n")
