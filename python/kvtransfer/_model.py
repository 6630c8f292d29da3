"""Settings of a vLLM model that change its KV, or the memory that holds it."""

from typing import Any


def rotation_of(model: Any) -> str | None:
    """A LongRoPE model rotates every key by one of two tables, which `max_model_len` chooses."""
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return "long" if model.max_model_len > rope["original_max_position_embeddings"] else "short"


def check_cache_stays_in_place(model: Any) -> None:
    if model.enable_sleep_mode:
        raise ValueError(
            "KvTransferConnector does not support --enable-sleep-mode: waking moves the KV cache "
            "to new pages, and transfers would use the old ones"
        )
