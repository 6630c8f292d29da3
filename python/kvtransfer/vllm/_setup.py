"""What the connector takes from vLLM's configuration, and what it refuses."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import vllm
from huggingface_hub import try_to_load_from_cache
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.kv_cache_interface import FullAttentionSpec

from .. import Node, Pool
from .._weights import fingerprint

SETTINGS = {*inspect.signature(Node).parameters, "model_id"} - {"role", "rank"}
ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}


def check_supported(config: Any, cache_config: Any) -> None:
    parallel, groups = config.parallel_config, cache_config.kv_cache_groups
    unknown = sorted(set(config.kv_transfer_config.kv_connector_extra_config) - SETTINGS)
    if unknown:
        raise ValueError(
            f"kv_connector_extra_config: unknown {unknown}; the keys are {sorted(SETTINGS)}"
        )
    context_parallel = (
        parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    )
    unsupported = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": context_parallel > 1,
        "speculative decoding": config.speculative_config is not None,
        "a hybrid or sliding-window KV cache": len(groups) != 1
        or not isinstance(groups[0].kv_cache_spec, FullAttentionSpec),
    }
    for what, is_asked_for in unsupported.items():
        if is_asked_for:
            raise ValueError(f"KvTransferConnector does not support {what}")


def model_of(config: Any) -> str:
    """All that decides a prompt's KV in every rank. Peers that differ in it never transfer."""
    model, extra = config.model_config, config.kv_transfer_config.kv_connector_extra_config
    return json.dumps(
        [
            vllm.__version__,
            extra.get("model_id") or [model.model, model.revision],
            model.quantization,
            model.dtype,
            config.cache_config.cache_dtype,
            getattr(model.hf_text_config, "rope_parameters", None),
        ],
        default=str,
        sort_keys=True,
    )


def traits_of(config: Any, cache_config: Any, is_on_gpu: bool) -> dict[str, str]:
    """What else must be equal on both sides. Release 0.1.0 knows none of these, so they travel
    beside the digest, and each is compared only if both sides give it."""
    traits = {"weights": _weights_of(config)}
    if not is_on_gpu:
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        spec = cache_config.kv_cache_groups[0].kv_cache_spec
        traits["cache packing"] = _get_attn_isa(
            config.model_config.dtype,
            spec.block_size,
            spec.head_size,
            config.cache_config.cache_dtype,
        )
    return {name: value for name, value in traits.items() if value}


def _weights_of(config: Any) -> str | None:
    model, loading = config.model_config, config.load_config
    if loading.load_format == "dummy":
        return f"dummy, seed {model.seed}"
    # A model that is streamed from object storage has no local files.
    name = model.model_weights or model.model
    if Path(name).exists() or "://" in name:
        return fingerprint(Path(name))
    cached = try_to_load_from_cache(name, "config.json", loading.download_dir, model.revision)
    return fingerprint(Path(cached).parent) if isinstance(cached, str) else None


def register(
    config: Any, cache_config: Any, layers: dict[str, Any], rank: int
) -> tuple[Node, Pool, str]:
    """Starts a rank's node, and registers its cache. Also returns the layout, in words."""
    order, group = (
        config.cache_config.get_resolved_kv_cache_layout(),
        cache_config.kv_cache_groups[0],
    )
    views = [layers[name] for name in group.layer_names]
    storage, first = views[0].untyped_storage(), views[0]
    # A kernel may see one of the scheduler's blocks as several of its own.
    stride = first.stride(0) * first.element_size() * (len(first) // cache_config.num_blocks)
    is_regular = all(
        view.untyped_storage().data_ptr() == storage.data_ptr() and view.stride() == first.stride()
        for view in views
    )
    if not (order.is_block_compact and is_regular):
        raise ValueError(f"KvTransferConnector does not support the KV cache layout {order.name}")
    # Layers that share their KV are one plane.
    planes = list(dict.fromkeys(view.data_ptr() - storage.data_ptr() for view in views))
    page_size = group.kv_cache_spec.page_size_bytes

    node = _start_node(config, rank, is_on_gpu=first.is_cuda)
    whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(storage)
    pool = node.register(
        whole,
        page_size,
        planes=planes,
        stride=stride,
        blocks=cache_config.num_blocks,
        owner="vllm-kv-cache",
    )
    # This is too coarse for CPUs with AMX, which `traits_of` tells apart. Older peers expect it.
    packing = "cuda" if first.is_cuda else torch.backends.cpu.get_cpu_capability()
    backends = sorted(backend.get_name() for backend in get_current_attn_backends(config))
    layout = [order.name, backends, packing, list(first.shape[1:]), len(planes), page_size]
    return node, pool, json.dumps(layout)


def _start_node(config: Any, rank: int, is_on_gpu: bool) -> Node:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    settings = {"checksums": not is_on_gpu, **transfer.kv_connector_extra_config}
    settings.pop("model_id", None)
    rank += parallel.data_parallel_index * parallel.tensor_parallel_size
    settings["rank"] = rank
    if settings.get("port"):
        settings["port"] += rank
    if isinstance(devices := settings.get("rdma_device"), list):
        settings["rdma_device"] = devices[rank % len(devices)] if devices else None
    settings["role"] = ROLES[transfer.kv_role]
    return Node(**settings)
