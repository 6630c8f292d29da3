"""What the connector takes from vLLM's configuration, and what it refuses."""

import inspect
import json
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import try_to_load_from_cache
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import AttentionSpec, iter_layer_specs

from .. import Node, _adapters, _model
from .._weights import fingerprint
from ._cache import groups_of

SETTINGS = {*inspect.signature(Node).parameters, "model_id"} - {"role", "rank"}
ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}


def check_supported(config: Any, cache_config: Any) -> None:
    parallel = config.parallel_config
    unknown = sorted(set(config.kv_transfer_config.kv_connector_extra_config) - SETTINGS)
    if unknown:
        raise ValueError(
            f"kv_connector_extra_config: unknown {unknown}; the keys are {sorted(SETTINGS)}"
        )
    context_parallel = (
        parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    )
    if context_parallel > 1:
        raise ValueError(
            "KvTransferConnector does not support context parallelism, which deals tokens to ranks"
        )
    _model.check_cache_stays_in_place(config.model_config)
    _model.check_media_are_named_by_content(config)
    _model.check_only_kv_is_needed(config)
    groups_of(cache_config)


def model_of(config: Any) -> str:
    """All that decides a prompt's KV in every rank. Peers that differ in it never transfer."""
    model = config.model_config
    extra = config.kv_transfer_config.kv_connector_extra_config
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
    """What else must be equal on both sides. These travel beside the digest, so that an error can
    name them, and each is compared only if both sides give it."""
    traits = {
        "weights": _weights_of(config.model_config, config.load_config),
        "draft model": _drafter_of(config),
        "LongRoPE table": _model.rotation_of(config.model_config),
    }
    groups = cache_config.kv_cache_groups
    specs = (spec for group in groups for spec in iter_layer_specs(group.kv_cache_spec))
    spec = next((spec for spec in specs if isinstance(spec, AttentionSpec)), None)
    if spec and not is_on_gpu:
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        traits["cache packing"] = _get_attn_isa(
            config.model_config.dtype,
            spec.block_size,
            spec.head_size,
            config.cache_config.cache_dtype,
        )
    return {name: value for name, value in traits.items() if value}


def drafter_has_kv(config: Any) -> bool:
    """A drafter with layers of its own has KV too. N-gram drafting has none."""
    speculative = config.speculative_config
    return bool(speculative and (speculative.use_eagle() or speculative.uses_draft_model()))


def _drafter_of(config: Any) -> str | None:
    if not drafter_has_kv(config):
        return None
    speculative = config.speculative_config
    model = speculative.draft_model_config
    return f"{speculative.method} {_weights_of(model, config.load_config) or model.model}"


def _weights_of(model: Any, loading: Any) -> str | None:
    if loading.load_format == "dummy":
        return f"dummy, seed {model.seed}"
    # A model that is streamed from object storage has no local files.
    name = model.model_weights or model.model
    if Path(name).exists() or "://" in name:
        return fingerprint(Path(name))
    cached = try_to_load_from_cache(name, "config.json", loading.download_dir, model.revision)
    return fingerprint(Path(cached).parent) if isinstance(cached, str) else None


def watch_adapter_loads() -> None:
    """Call it in the scheduler's process, which also runs the executor."""
    from vllm.v1.executor.abstract import Executor

    _adapters.watch_loads(Executor)


def start_node(config: Any, rank: int, is_on_gpu: bool) -> Node:
    transfer = config.kv_transfer_config
    parallel = config.parallel_config
    settings = {"checksums": not is_on_gpu, **transfer.kv_connector_extra_config}
    settings.pop("model_id", None)
    rank += (
        parallel.data_parallel_index
        * parallel.tensor_parallel_size
        * parallel.pipeline_parallel_size
    )
    settings["rank"] = rank
    # Under Ray, the workers of every node get the same settings.
    if settings.get("host") == "auto":
        settings["host"] = get_ip()
    if settings.get("port"):
        settings["port"] += rank
    if isinstance(devices := settings.get("rdma_device"), list):
        settings["rdma_device"] = devices[rank % len(devices)] if devices else None
    settings["role"] = ROLES[transfer.kv_role]
    return Node(**settings)
