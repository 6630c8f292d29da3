"""Which weights a vLLM engine holds for each LoRA adapter.

vLLM reads an adapter's files when it loads the adapter, and again after each eviction. So once the
files are overwritten, the engine may hold either version, and so may its prefix cache.
"""

import logging
import secrets
from contextlib import suppress
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import Any

from ._weights import adapter_fingerprint

# vLLM prints only the loggers under its own name.
log = logging.getLogger("vllm.kvtransfer")


def fingerprint_of(lora: Any) -> str | None:
    """The fingerprint of a `LoRARequest`'s adapter. None if it has never had local files."""
    if not lora:
        return None
    # With `load_inplace`, vLLM reads the files anew for every request.
    if lora.load_inplace:
        return adapter_fingerprint(_folder_of(lora.lora_path))
    return _adapter(lora.lora_int_id, lora.lora_path).fingerprint()


@cache
def watch_loads(executor: Any) -> None:
    """Wraps `add_lora` of vLLM's class `Executor`, since vLLM tells no connector of a load."""
    add_lora = executor.add_lora

    @wraps(add_lora)
    def add_and_fingerprint(self: Any, lora_request: Any) -> Any:
        # Local files may change during the load. The load itself updates a repository's files.
        with suppress(OSError, RuntimeError):
            if Path(lora_request.lora_path).expanduser().exists():
                fingerprint_of(lora_request)
        result = add_lora(self, lora_request)
        fingerprint_of(lora_request)
        return result

    executor.add_lora = add_and_fingerprint


class _Adapter:
    def __init__(self, path: str) -> None:
        self._path = path
        self._stamps: list[tuple[int, ...]] | None = None
        self._loaded: str | None = None
        self._is_overwritten = False

    def fingerprint(self) -> str | None:
        """An overwritten adapter gets a random fingerprint, which no peer's can match."""
        if not self._is_overwritten:
            self._check_files()
        return secrets.token_hex() if self._is_overwritten else self._loaded

    def _check_files(self) -> None:
        folder = _folder_of(self._path)
        stamps = _stamps_of(folder)
        # vLLM cannot load files that are missing or half written, so it keeps what it has.
        if stamps == self._stamps or not (current := adapter_fingerprint(folder)):
            return
        self._stamps, self._loaded = stamps, self._loaded or current
        if current != self._loaded:
            self._is_overwritten = True
            log.warning(
                "The LoRA adapter in %s has changed since it was loaded, so kvtransfer will not "
                "transfer its KV. Load the changed adapter from a new path.",
                self._path,
            )


@lru_cache(maxsize=4096)
def _adapter(_id: int, path: str) -> _Adapter:
    """vLLM gives an adapter a new id when it is unloaded and loaded again."""
    return _Adapter(path)


def _folder_of(path: str) -> Path:
    """`path` is a local folder, or the name of a repository in Hugging Face's cache."""
    with suppress(ImportError, OSError, RuntimeError, ValueError):
        if (folder := Path(path).expanduser()).exists():
            return folder
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(path, "adapter_config.json"), str):
            return Path(cached).parent
    return Path(path)


def _stamps_of(folder: Path) -> list[tuple[int, ...]]:
    """Changes when any of the adapter's files does, and is cheap enough for every request."""
    try:
        stats = [path.stat() for path in sorted(folder.glob("adapter_*"))]
    except OSError:
        return []
    return [(it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in stats]
