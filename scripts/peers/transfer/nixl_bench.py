"""NIXL READ of a scatter list, timed as vLLM uses it: make_prepped_xfer, post, poll.

UCX_PROTO_INFO=y shows the lane.
"""

import os
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import harness
import numpy as np


def start_agent(module: str, name: str, base: int, size: int, memory_type: str = "DRAM") -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    nixl = import_module(module)
    config = nixl.nixl_agent_config(enable_prog_thread=name == "lender", backends=[])
    agent = nixl.nixl_agent(name, config)
    agent.create_backend("UCX", {})
    agent.register_memory([(base, size, 0, "")], memory_type)
    return agent


def descriptors(base: int, size: int, count: int) -> harness.Words:
    """Rows of address, length and device."""
    table = np.zeros((count, 3), np.uint64)
    table[:, 0] = base + np.arange(count) * size
    table[:, 1] = size
    return table


def prepare_read(
    agent: Any, into: int, pool: int, size: int, count: int, memory_type: str = "DRAM"
) -> harness.Read:
    """`into` and `pool` are the addresses of the reader's memory and of the lender's."""
    local = agent.prep_xfer_dlist("", descriptors(into, size, count), memory_type)
    lent = descriptors(pool, size, harness.POOL_BYTES // size)
    remote = agent.prep_xfer_dlist("lender", lent, memory_type)
    order = np.arange(count, dtype=np.int32)

    def read(picks: harness.Picks) -> None:
        handle = agent.make_prepped_xfer("READ", local, order, remote, picks.astype(np.int32))
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        harness.check(state == "DONE", "READ")
        handle.release()

    return read


def start_on_host(name: str, case: str, memory: harness.Words) -> Any:
    if case == "nixl-tcp":
        os.environ["UCX_TLS"] = "tcp"
    return start_agent("nixl_cu12", name, memory.ctypes.data, memory.nbytes)


def lender(pipe: Connection, case: str) -> None:
    pool = harness.words(harness.POOL_BYTES)
    agent = start_on_host("lender", case, pool)
    pipe.send((os.getpid(), agent.get_agent_metadata(), pool.ctypes.data))
    pipe.recv()


def reader(pipe: Connection, case: str) -> None:
    destination = harness.words(harness.DESTINATION_BYTES)
    agent = start_on_host("reader", case, destination)
    pid, metadata, base = pipe.recv()
    agent.add_remote_agent(metadata)
    prepare = partial(prepare_read, agent, destination.ctypes.data, base)
    harness.measure(case, pid, destination, prepare)


if __name__ == "__main__":
    harness.main(lender, reader)
