"""GB/s of scattered blocks between two processes on one GPU, for kvtransfer and for NIXL.

It needs torch, NIXL and kvtransfer, and tests/gpu on PYTHONPATH. kvtransfer's time includes
lending, the ticket's trip through a pipe, claim and commit. Every byte is checked.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import lenders
import numpy as np
import torch
from harness import POOL_BYTES
from lenders import DEVICE, blank, child, numbered
from nixl_bench import prepare_read, start_agent

import kvtransfer

SHAPES = [(4 << 10, 8192), (32 << 10, 2048), (1 << 20, 64)]
RUNS, ROUNDS = 3, 9
MEMORY_TYPE = "VRAM" if DEVICE == "cuda" else "DRAM"
# kvtransfer sets this itself. Without it, NIXL 1.5.1 uses TCP on a host that has no NVLink.
DIRECT_GETS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}


def median_speed(memory: Any, size: int, read: Callable[[Any], None]) -> float:
    """`read(picks)` fills `memory` with those blocks of the pool."""
    rng, count, seconds = np.random.default_rng(1), memory.nbytes // size, []
    for _ in range(1 + ROUNDS):
        picks = rng.choice(POOL_BYTES // size, count, replace=False)
        memory.fill_(-1)
        lenders.synchronize()
        start = time.perf_counter()
        read(picks)
        seconds.append(time.perf_counter() - start)
        first_words = torch.from_numpy(picks).to(DEVICE)[:, None] * (size // 8)
        assert torch.equal(memory.view(count, -1), first_words + numbered(size, DEVICE))
    return float(memory.nbytes / 1e9 / statistics.median(seconds[1:]))


class Nixl:
    """One side, timed as vLLM uses it: make_prepped_xfer, post, poll."""

    def __init__(self, name: str, size: int) -> None:
        self.memory = numbered(size, DEVICE)
        self.agent = start_agent(lenders.NIXL, name, self.memory.data_ptr(), size, MEMORY_TYPE)

    def describe(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.memory.data_ptr()

    def speed(self, metadata: bytes, base: int, size: int, count: int) -> float:
        self.agent.add_remote_agent(metadata)
        read = prepare_read(self.agent, self.memory.data_ptr(), base, size, count, MEMORY_TYPE)
        return statistics.median(median_speed(self.memory, size, read) for _ in range(RUNS))


def nixl_speed(size: int, count: int, environment: dict[str, str]) -> Any:
    with (
        child(Nixl, "lender", POOL_BYTES, **DIRECT_GETS) as lender,
        child(Nixl, "reader", size * count, **environment) as reader,
    ):
        return reader.call("speed", *lender.call("describe"), size, count)


def kvtransfer_speed(size: int, count: int) -> float:
    with (
        child(lenders.KvTransferLender, POOL_BYTES, DEVICE, size) as lender,
        kvtransfer.Node("ucx", checksums=False) as node,
    ):
        memory, into = blank(size * count, DEVICE), list(range(count))
        pool = node.register(memory, size)

        def read(picks: Any) -> None:
            pool.read(lender.call("lend", picks.tolist()), into, holds=b"").wait(60)

        return statistics.median(median_speed(memory, size, read) for _ in range(RUNS))


if __name__ == "__main__":
    lenders.use_nixls_ucx()
    for shape in SHAPES:
        ours, direct = kvtransfer_speed(*shape), nixl_speed(*shape, DIRECT_GETS)
        print(f"{shape[0] >> 10:>5} KiB blocks: kvtransfer {ours:.2f},", end=" ")
        print(f"NIXL with direct gets {direct:.2f}, NIXL {nixl_speed(*shape, {}):.2f}", flush=True)
    # The libnl in NIXL's wheel crashes in a destructor, so the process skips its normal exit.
    os._exit(0)
