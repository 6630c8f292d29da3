"""NIXL READ of a scatter list, timed as vLLM uses it: make_prepped_xfer, post, poll.

UCX_PROTO_INFO=y shows the lane.
"""

import os
from multiprocessing.connection import Connection
from typing import Any

import harness
import numpy as np


def start_agent(name: str, case: str, memory: harness.Words, progress_thread: bool) -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    if case == "nixl-tcp":
        os.environ["UCX_TLS"] = "tcp"
    from nixl_cu12 import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=progress_thread, backends=[]))
    agent.create_backend("UCX", {})
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    return agent


def descriptors(base: int, size: int, count: int) -> harness.Words:
    """Rows of address, length and device."""
    table = np.zeros((count, 3), np.uint64)
    table[:, 0] = base + np.arange(count) * size
    table[:, 1] = size
    return table


def lender(pipe: Connection, case: str) -> None:
    pool = harness.words(harness.POOL_BYTES)
    agent = start_agent("lender", case, pool, progress_thread=True)
    pipe.send((os.getpid(), agent.get_agent_metadata(), pool.ctypes.data))
    pipe.recv()


def reader(pipe: Connection, case: str) -> None:
    destination = harness.words(harness.DESTINATION_BYTES)
    agent = start_agent("reader", case, destination, progress_thread=False)
    pid, metadata, base = pipe.recv()
    agent.add_remote_agent(metadata)

    def prepare(size: int, count: int) -> harness.Read:
        local = agent.prep_xfer_dlist("", descriptors(destination.ctypes.data, size, count), "DRAM")
        remote = agent.prep_xfer_dlist(
            "lender", descriptors(base, size, harness.POOL_BYTES // size), "DRAM"
        )
        order = np.arange(count, dtype=np.int32)

        def read(picks: harness.Picks) -> None:
            handle = agent.make_prepped_xfer("READ", local, order, remote, picks.astype(np.int32))
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            harness.check(state == "DONE", "READ")
            handle.release()

        return read

    harness.measure(case, pid, destination, prepare)


if __name__ == "__main__":
    harness.main(lender, reader)
