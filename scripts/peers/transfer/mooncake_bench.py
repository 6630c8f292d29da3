"""Mooncake transfer engine READ of a scatter list, over TCP."""

import os
from multiprocessing.connection import Connection
from typing import Any

import harness
import numpy as np

BLOCKS_PER_CALL = 1024  # The default settings refuse 8192: "TCP lane queue-full".


def start_engine(memory: harness.Words) -> Any:
    os.environ.update(MC_FORCE_TCP="1", MC_TCP_BIND_ADDRESS="127.0.0.1")
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    harness.check(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0, "initialize")
    harness.check(engine.register_memory(memory.ctypes.data, memory.nbytes) == 0, "register_memory")
    return engine


def lender(pipe: Connection, _case: str) -> None:
    pool = harness.words(harness.POOL_BYTES)
    engine = start_engine(pool)
    pipe.send((os.getpid(), f"127.0.0.1:{engine.get_rpc_port()}", pool.ctypes.data))
    pipe.recv()


def reader(pipe: Connection, case: str) -> None:
    destination = harness.words(harness.DESTINATION_BYTES)
    engine = start_engine(destination)
    pid, peer, base = pipe.recv()

    def prepare(size: int, count: int) -> harness.Read:
        local = (destination.ctypes.data + np.arange(count) * size).tolist()
        lengths = [size] * count

        def read(picks: harness.Picks) -> None:
            remote = (base + picks * size).tolist()
            for start in range(0, count, BLOCKS_PER_CALL):
                part = slice(start, start + BLOCKS_PER_CALL)
                status = engine.batch_transfer_sync_read(
                    peer, local[part], remote[part], lengths[part]
                )
                harness.check(status == 0, "READ")

        return read

    harness.measure(case, pid, destination, prepare)


if __name__ == "__main__":
    harness.main(lender, reader)
