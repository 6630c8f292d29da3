"""Describes vLLM's KV cache to kvtransfer: its groups, and where each layer's heads lie."""

import json
from typing import Any

import torch
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    MambaSpec,
    SlidingWindowSpec,
    UniformTypeKVCacheSpecs,
    iter_layer_specs,
)

from .. import Node, Pool


def groups_of(cache_config: Any) -> list[dict[str, Any]]:
    """The cache groups, as the native scheduler takes them. A kind that cannot move is an error."""
    return [_describe_group(group) for group in cache_config.kv_cache_groups]


def _describe_group(group: Any) -> dict[str, Any]:
    # A pipeline stage may have no layer of a group.
    spec = next(iter(iter_layer_specs(group.kv_cache_spec)), None)
    refusal = f"KvTransferConnector does not support a KV cache of {type(spec).__name__}"
    if group.host_resident or not group.enable_kv_transfer:
        raise ValueError(f"{refusal} that vLLM keeps out of transfers")
    if spec and spec.prefix_replay_tokens:
        raise ValueError(f"{refusal} whose window is replayed")
    if spec is None or isinstance(spec, FullAttentionSpec):
        return {"kind": "full", "block_tokens": group.kv_cache_spec.block_size}
    if isinstance(spec, SlidingWindowSpec | ChunkedLocalAttentionSpec):
        return {"kind": "window", "block_tokens": spec.block_size}
    if isinstance(spec, MambaSpec) and spec.mamba_cache_mode in ("none", "align"):
        return {"kind": "state", "scratch_blocks": spec.num_speculative_blocks}
    raise ValueError(f"{refusal}: it knows full attention, windows and single Mamba states")


def tokens_left_to_decode(config: Any, cache_config: Any) -> int:
    """How many of a prompt's last tokens prefill must not compute.

    Decode has to run the last token to get its logits. A Mamba state cannot be wound back for that,
    and a window would already have dropped the first token that it attends to. Chained MTP modules
    read ahead, and would put prefill's unverified drafts into the cache.
    """
    cannot_rewind = any(group["kind"] != "full" for group in groups_of(cache_config))
    return max(int(cannot_rewind), int(config.num_prefill_lookahead_tokens) - 1)


class RankCache:
    """One rank's cache. `sets` has each set of like layers, with where their pages lie."""

    def __init__(self, config: Any, cache_config: Any, views: dict[str, Any]) -> None:
        self._config = config
        self._cache_config = cache_config
        self._order = config.cache_config.get_resolved_kv_cache_layout()
        self._first = next(iter(views.values()))
        self._storage = self._first.untyped_storage()
        self._views = views
        storages = {view.untyped_storage().data_ptr() for view in views.values()}
        if not self._order.is_block_compact or len(storages) > 1:
            raise ValueError(
                f"KvTransferConnector does not support the KV cache layout {self._order.name}: "
                "each page must be one run of bytes, and all of them in one allocation"
            )
        sets: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        for index, group in enumerate(cache_config.kv_cache_groups):
            for name in self._own_layers(group):
                self._add_layer(sets, index, name, _spec_of(group, name))
        self.sets = list(sets.values())

    def _own_layers(self, group: Any) -> list[str]:
        """A layer that shares an earlier layer's KV has no pages of its own."""
        by_offset: dict[int, str] = {}
        for name in group.layer_names:
            if name in self._views:
                by_offset.setdefault(self._offset(name), name)
        return list(by_offset.values())

    def _offset(self, name: str) -> int:
        return int(self._views[name].data_ptr() - self._storage.data_ptr())

    def _add_layer(self, sets: dict[str, Any], group: int, name: str, spec: Any) -> None:
        view = self._views[name]
        # A kernel may see one of the scheduler's blocks as several. Each is then listed as a layer.
        pieces = len(view) // self._cache_config.num_blocks
        piece_stride = view.stride(0) * view.element_size()
        heads, heads_here = self._heads(spec)
        head_bytes = view[0].numel() * view.element_size() // heads_here
        layers = {"group": group, "heads": heads, "format": self._format(name, spec, head_bytes)}
        pages = {"head_bytes": head_bytes, "stride": piece_stride * pieces}
        key = json.dumps([layers, pages])
        layers, pages = sets.setdefault(key, ({**layers, "layers": []}, {**pages, "offsets": []}))
        for piece in range(pieces):
            layers["layers"].append(f"{name}/{piece}" if piece else name)
            pages["offsets"].append(self._offset(name) + piece * piece_stride)

    def _heads(self, spec: Any) -> tuple[int, int]:
        """A layer's heads in the whole model, and in this rank.

        A page that cannot be cut by heads counts as one head of its own at each rank. It then moves
        only between equal numbers of ranks.
        """
        ranks = self._config.parallel_config.tensor_parallel_size
        if isinstance(spec, MambaSpec):
            return (1 if spec.tp_replicated else ranks), 1
        if spec.max_tp_shards == 1:
            return 1, 1
        is_plain = spec.num_head_slots is None and spec.state_content_bytes is None
        if not (is_plain and self._order.is_block_contiguous):
            return ranks, 1
        if spec.num_kv_heads > 1:
            return spec.num_kv_heads * ranks, spec.num_kv_heads
        return min(ranks, self._config.model_config.get_total_num_kv_heads()), 1

    def _format(self, name: str, spec: Any, head_bytes: int) -> str:
        layer = self._config.compilation_config.static_forward_context[name]
        words = [
            layer.get_attn_backend().get_name(),
            self._first.device.type,
            f"{head_bytes} bytes",
        ]
        if isinstance(spec, MambaSpec):
            return ", ".join([*words, str(spec.shapes), str(spec.dtypes)])
        window = getattr(spec, "sliding_window", None)
        shape = f"{spec.block_size} tokens of {spec.head_size} x {spec.dtype}"
        return ", ".join([*words, self._order.name, shape, f"window {window}"])

    def register(self, node: Node) -> Pool:
        """The pool's own blocks are those of the first set, which is all of a plain cache."""
        layers, pages = self.sets[0]
        group = self._cache_config.kv_cache_groups[layers["group"]]
        whole = torch.empty(0, dtype=torch.uint8, device=self._first.device).set_(self._storage)
        names = [name for name in layers["layers"] if name in self._views]
        return node.register(
            whole,
            _spec_of(group, names[0]).page_size_bytes,
            planes=[self._offset(name) for name in names],
            stride=pages["stride"],
            blocks=self._cache_config.num_blocks,
            owner="vllm-kv-cache",
        )


def _spec_of(group: Any, layer: str) -> Any:
    spec = group.kv_cache_spec
    return spec.kv_cache_specs[layer] if isinstance(spec, UniformTypeKVCacheSpecs) else spec
