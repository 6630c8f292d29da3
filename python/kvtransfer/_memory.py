"""Where a buffer or a tensor lies, and what keeps it there."""

import ctypes
from typing import Any

Span = tuple[int, int, bool]
"""An address, a length, and whether it is CUDA memory."""


def span_of(memory: Any) -> tuple[Span, object]:
    if hasattr(memory, "untyped_storage"):
        return _of_tensor(memory)
    view = memoryview(memory)
    if view.readonly or not view.c_contiguous:
        raise ValueError("the buffer must be writable and contiguous")
    # While this exists, the buffer cannot be resized or closed.
    export = (ctypes.c_char * view.nbytes).from_buffer(view)
    return (ctypes.addressof(export), view.nbytes, False), export


def _of_tensor(tensor: Any) -> tuple[Span, object]:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"a tensor must be on cpu or cuda, not on {tensor.device.type}")
    if not tensor.is_contiguous():
        raise ValueError("the tensor must be contiguous")
    span = (tensor.data_ptr(), tensor.nbytes, tensor.device.type == "cuda")
    # Keep the storage, not the tensor, since a tensor can be given another storage.
    return span, tensor.untyped_storage()
