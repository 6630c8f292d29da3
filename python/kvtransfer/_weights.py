"""A fingerprint of a checkpoint, from samples of its files.

The files are read, and not the loaded tensors, because engines repack weights for their hardware.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

SAMPLE_BYTES = 1024
SAMPLES_OF_A_PLAIN_FILE = 1024
# In the order in which vLLM prefers them.
PLAIN_PATTERNS = ("*.gguf", "pytorch_model*.bin", "adapter_model.bin", "*.pt")
# The settings by which vLLM scales an adapter's weights.
ADAPTER_SCALING = ("r", "lora_alpha", "use_rslora")


def fingerprint(checkpoint: Path) -> str | None:
    """Equal for equal weights, however they are sharded. None if no file of weights is there."""
    if files := _safetensors_of(checkpoint):
        samples = [sample for path in files for sample in _tensor_samples(path)]
    else:
        samples = [sample for path in _plain_files_of(checkpoint) for sample in _even_samples(path)]
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest() if samples else None


def adapter_fingerprint(folder: Path) -> str | None:
    """Equal for LoRA adapters of equal weights and scale. None if the files cannot be read."""
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        scaling = [float(config.get(name) or 0) for name in ADAPTER_SCALING]
        weights = fingerprint(folder)
    # A request names the adapter, so files that are half replaced must not stop the engine.
    except Exception:
        return None
    return weights and f"{weights} {scaling}"


def _safetensors_of(folder: Path) -> list[Path]:
    """With an index, vLLM loads only the files that it names."""
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return list(folder.glob("*.safetensors"))
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in names]


def _plain_files_of(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        return [checkpoint]
    by_pattern = (list(checkpoint.glob(pattern)) for pattern in PLAIN_PATTERNS)
    return next(filter(None, by_pattern), [])


def _tensor_samples(path: Path) -> Iterator[bytes]:
    """A hash of each tensor's name, shape and middle, since a fine-tune may change only a few."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(header_bytes))
        tensors.pop("__metadata__", None)
        for name, tensor in tensors.items():
            start, end = tensor["data_offsets"]
            length = min(SAMPLE_BYTES, end - start)
            offset = 8 + header_bytes + start + (end - start - length) // 2
            label = json.dumps([name, tensor["dtype"], tensor["shape"]]).encode()
            sample = os.pread(file.fileno(), length, offset)
            if len(sample) < length:
                raise ValueError(f"{path} ends before its tensor {name}")
            yield hashlib.sha256(label + sample).digest()


def _even_samples(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        for index in range(SAMPLES_OF_A_PLAIN_FILE):
            sample = os.pread(file.fileno(), SAMPLE_BYTES, size * index // SAMPLES_OF_A_PLAIN_FILE)
            yield hashlib.sha256(f"{index} of {size}".encode() + sample).digest()
