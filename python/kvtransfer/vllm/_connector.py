"""Translates vLLM's calls for the native scheduler and worker, which hold the logic."""

import json
from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from .. import Node, _native
from . import _setup
from ._stats import Metrics, Stats

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.kvtransfer")


@dataclass
class Commands(KVConnectorMetadata):
    json: str


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    issuer: str
    layout: str
    traits: dict[str, str]


def _prompt_of(request: Any) -> tuple[list[int], str] | None:
    """The prompt's tokens, and a text of all else that decides their KV.

    None for a prompt of embeddings, which cannot be named in a digest and so is never transferred.
    """
    if not request.prompt_token_ids or request.prompt_embeds is not None:
        return None
    adapter = request.lora_request and request.lora_request.lora_name
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()]
    return request.prompt_token_ids, json.dumps([adapter, request.cache_salt, media])


def _has_flag(request: Any, leg: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and params.get(leg) is True


class KvTransferConnector(KVConnectorBase_V1):
    """vLLM makes one for its scheduler, and one for each worker."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: _native.Scheduler
    _traits: dict[str, str]
    _worker: _native.Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _setup.check_supported(vllm_config, kv_cache_config)
        self._node: Node | None = None
        self._handshake: Handshake | None = None
        self._failed_blocks: set[int] = set()
        self._stats = Stats()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """The layout that NixlConnector asks for, in which each page is contiguous. MLA's is."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    # The scheduler's side.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
        workers = [(worker.issuer, worker.layout) for _, worker in sorted(metadata.items())]
        block_tokens = self._kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        model = _setup.model_of(self._vllm_config)
        self._traits = metadata[0].traits
        if "weights" not in self._traits:
            logger.warning("kvtransfer finds no files of weights, so it compares only their name")
        self._scheduler = _native.Scheduler(model, block_tokens, workers, self._traits)

    def on_new_request(self, request: Any) -> None:
        loads = self._kv_transfer_config.is_kv_consumer and _has_flag(request, "do_remote_prefill")
        if loads and (prompt := _prompt_of(request)):
            handoff = json.dumps(request.kv_transfer_params, default=str)
            self._scheduler.claim(request.request_id, *prompt, handoff)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.loadable(request.request_id, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler.awaits_blocks(request.request_id):
            (ids,) = blocks.get_block_ids()
            self._scheduler.allocated(request.request_id, ids, num_external_tokens)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.finished(request.request_id)
        is_whole = request.status in (
            RequestStatus.FINISHED_LENGTH_CAPPED,
            RequestStatus.FINISHED_STOPPED,
        )
        lends = self._kv_transfer_config.is_kv_producer and _has_flag(request, "do_remote_decode")
        prompt = _prompt_of(request) if lends and is_whole else None
        tickets = prompt and self._scheduler.lend(request.request_id, *prompt, block_ids)
        if not tickets:
            return False, None
        params = {"do_remote_prefill": True, "do_remote_decode": False}
        return True, {**params, "tickets": json.loads(tickets), "traits": self._traits}

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_commands()

    def build_connector_meta(self, scheduler_output: Any) -> Commands:
        return Commands(self._scheduler.take_commands())

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        rank = get_tensor_model_parallel_rank()
        self._node, pool, layout = _setup.register(
            self._vllm_config, self._kv_cache_config, kv_caches, rank
        )
        self._worker = _native.Worker(pool._native, rank)
        is_on_gpu = next(iter(kv_caches.values())).is_cuda
        traits = (
            {} if rank else _setup.traits_of(self._vllm_config, self._kv_cache_config, is_on_gpu)
        )
        self._handshake = Handshake(self._worker.issuer(), layout, traits)
        logger.info("kvtransfer has registered the KV cache, on %s", self._node.transport)

    def get_handshake_metadata(self) -> Handshake | None:
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: Commands) -> None:
        """vLLM calls this before the forward pass, so transfers that start here overlap with it.

        vLLM does not zero blocks that are loaded asynchronously, so a load can start at once.
        """
        super().bind_connector_metadata(connector_metadata)
        self._worker.execute(connector_metadata.json)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(self, *arguments: Any, **kwargs: Any) -> None:
        """Blocks are lent where they lie."""

    def wait_for_save(self) -> None:
        """Blocks are lent where they lie."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = json.loads(self._worker.take_results())
        self._failed_blocks.update(results["failed_blocks"])
        for record in results["records"]:
            request_id, error = record.pop("request_id"), record.pop("error")
            if record["outcome"] not in ("ok", "cancelled"):
                logger.warning("The KV transfer of %s failed: %s", request_id, error)
            self._stats.records.append(record)
        return KVConnectorTransferResults(
            finished_sending=set(results["lent"]),
            finished_recving=set(results["loaded"]),
            failed_recving=set(results["failed"]),
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def get_kv_connector_stats(self) -> Stats | None:
        stats, self._stats = self._stats, Stats()
        return None if stats.is_empty() else stats

    def shutdown(self) -> None:
        if self._node is not None:
            self._node.close()

    # The API server's side.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)
