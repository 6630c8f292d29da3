"""Translates vLLM's calls for the native scheduler and worker, which hold the logic."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from .. import Node, _adapters, _native
from .._steps import LaunchedSteps, ScheduledSteps
from . import _cache, _setup
from ._stats import Metrics, Stats

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.kvtransfer")


@dataclass
class Commands(KVConnectorMetadata):
    json: str
    step: int = 0
    after_step: int = 0
    """The commands may touch blocks that steps up to this one have written."""


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    issuer: str
    sets: list[dict[str, Any]]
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


def _drop_last_tokens(request: Any, count: int) -> None:
    """vLLM has no call for this. Its own connectors change the same fields."""
    del request.prompt_token_ids[-count:]
    del request._all_token_ids[-count:]
    request.num_prompt_tokens -= count
    request.max_tokens = 1


class KvTransferConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one for its scheduler, and one for each worker."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: _native.Scheduler
    _worker: _native.Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _setup.check_supported(vllm_config, kv_cache_config)
        self._tokens_left_to_decode = _cache.tokens_left_to_decode(vllm_config, kv_cache_config)
        self._node: Node | None = None
        self._handshake: Handshake | None = None
        self._failed_blocks: set[int] = set()
        self._stats = Stats()
        self._drafter_has_kv = _setup.drafter_has_kv(vllm_config)
        self._scheduled = ScheduledSteps()
        self._launched = LaunchedSteps()
        self._is_on_gpu = False
        if vllm_config.lora_config and role is KVConnectorRole.SCHEDULER:
            _setup.watch_adapter_loads()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """NixlConnector's layout, in which each page is contiguous. MLA's pages always are."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        """`metadata` is by pipeline stage and tensor-parallel rank."""
        workers = [worker for _, worker in sorted(metadata.items())]
        if not all(isinstance(worker, Handshake) for worker in workers):
            raise ValueError(
                "KvTransferConnector cannot share a MultiConnector with NixlConnector: "
                "vLLM passes on the handshake of only one of them"
            )
        tensor_ranks = self._vllm_config.parallel_config.tensor_parallel_size
        stages = [worker.sets for worker in workers[::tensor_ranks]]
        if "weights" not in workers[0].traits:
            logger.warning("kvtransfer finds no files of weights, so it compares only their name")
        setup = {
            "model": _setup.model_of(self._vllm_config),
            "groups": _cache.groups_of(self._kv_cache_config),
            "sharding": {"tensor_ranks": tensor_ranks, "stages": stages},
            "traits": workers[0].traits,
            "issuers": [json.loads(worker.issuer) for worker in workers],
        }
        self._scheduler = _native.Scheduler(json.dumps(setup))

    def on_new_request(self, request: Any) -> None:
        prompt = _prompt_of(request)
        # With prompt log probabilities, decode loads nothing, and prefill needs the whole prompt.
        left = 0 if request.get_skip_reading_prefix_cache() else self._tokens_left_to_decode
        if self._lends(request) and left:
            if prompt and len(prompt[0]) > left:
                _drop_last_tokens(request, left)
            else:
                request.kv_transfer_params["do_remote_decode"] = False
        loads = self._kv_transfer_config.is_kv_consumer and _has_flag(request, "do_remote_prefill")
        if loads and prompt and len(prompt[0]) > left:
            tokens, context = prompt
            handoff = json.dumps(request.kv_transfer_params, default=str)
            adapter = _adapters.fingerprint_of(request.lora_request)
            self._scheduler.claim(
                request.request_id, tokens[: len(tokens) - left], context, handoff, adapter
            )

    def _lends(self, request: Any) -> bool:
        return self._kv_transfer_config.is_kv_producer and _has_flag(request, "do_remote_decode")

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """A load fills every group, so vLLM must not zero any of their blocks meanwhile."""
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.loadable(request.request_id, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler.awaits_blocks(request.request_id):
            ids = blocks.get_block_ids()
            self._scheduler.allocated(request.request_id, ids, num_external_tokens)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """MultiConnector calls this if another of its children knows only one cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.finished(request.request_id)
        self._scheduled.on_request_ended(request.request_id)
        is_whole = request.status in (
            RequestStatus.FINISHED_LENGTH_CAPPED,
            RequestStatus.FINISHED_STOPPED,
        )
        prompt = _prompt_of(request) if self._lends(request) and is_whole else None
        handoff = prompt and self._scheduler.lend(
            request.request_id, *prompt, block_ids, _adapters.fingerprint_of(request.lora_request)
        )
        if not handoff:
            return False, None
        return True, {"do_remote_prefill": True, "do_remote_decode": False, **json.loads(handoff)}

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_commands()

    def build_connector_meta(self, scheduler_output: Any) -> Commands:
        steps = self._scheduled
        if self._drafter_has_kv:
            steps.begin(scheduler_output.num_scheduled_tokens)
        after_step = steps.last_of_ended_requests if self._scheduler.has_commands() else 0
        return Commands(self._scheduler.take_commands(), steps.current, after_step)

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        cache_config = self._kv_cache_config
        tensor_ranks = config.parallel_config.tensor_parallel_size
        rank = get_pp_group().rank_in_group * tensor_ranks + get_tensor_model_parallel_rank()
        is_on_gpu = self._is_on_gpu = next(iter(kv_caches.values())).is_cuda
        cache = _cache.RankCache(config, cache_config, kv_caches)
        self._node = _setup.start_node(config, rank, is_on_gpu)
        pool = cache.register(self._node)
        self._worker = _native.Worker(pool._native, rank, tensor_ranks, json.dumps(cache.sets))
        traits = {} if rank else _setup.traits_of(config, cache_config, is_on_gpu)
        sets = [layer_set for layer_set, _ in cache.sets]
        self._handshake = Handshake(self._worker.issuer(), sets, traits)
        logger.info("kvtransfer has registered the KV cache, on %s", self._node.transport)

    def get_handshake_metadata(self) -> Handshake | None:
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: Commands) -> None:
        """vLLM calls this before the forward pass, so transfers that start here overlap with it.

        vLLM does not zero blocks that are loaded asynchronously, so a load can start at once.
        """
        super().bind_connector_metadata(connector_metadata)
        self._launched.wait_for(connector_metadata.after_step)
        self._worker.execute(connector_metadata.json)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(self, *arguments: Any, **kwargs: Any) -> None:
        """Blocks are lent where they lie."""

    def wait_for_save(self) -> None:
        """Both model runners call this once they have launched the step's drafter."""
        if self._drafter_has_kv and self._is_on_gpu and self.has_connector_metadata():
            end = torch.cuda.Event()
            end.record()
            self._launched.on_launched(self._get_connector_metadata().step, end)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = json.loads(self._worker.take_results())
        # With several groups, vLLM takes failures by request alone, and raises an error for blocks.
        if len(self._kv_cache_config.kv_cache_groups) == 1:
            self._failed_blocks.update(results["failed_blocks"])
        for record in results["records"]:
            request_id = record.pop("request_id")
            error = record.pop("error")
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
