"""The limits: a scatter read by one thread of memcpy, process_vm_readv or TCP."""

import ctypes
import os
import socket
from ctypes import c_int, c_long, c_void_p
from multiprocessing.connection import Connection
from typing import Any

import harness
import numpy as np

loops = ctypes.CDLL(os.environ["LIMITS_LIBRARY"])  # limits.c
loops.by_memcpy.argtypes = [c_void_p, c_void_p, c_void_p, c_long, c_long]
loops.by_iovec.argtypes = [c_int, *loops.by_memcpy.argtypes]


def receive(peer: socket.socket, array: Any, size: int) -> None:
    harness.check(peer.recv_into(array, size, socket.MSG_WAITALL) == size, "recv")


def lender(pipe: Connection, _case: str) -> None:
    """Answers each request (block size, count, indices) with the blocks. Only tcp sends any."""
    pool = harness.words(harness.POOL_BYTES)
    server = socket.create_server(("127.0.0.1", 0))
    pipe.send((os.getpid(), server.getsockname(), pool.ctypes.data))
    peer, _ = server.accept()
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while head := peer.recv(16, socket.MSG_WAITALL):
        size, count = np.frombuffer(head, np.int64).tolist()
        picks = np.empty(count, np.int64)
        receive(peer, picks, picks.nbytes)
        status = loops.by_iovec(
            peer.fileno(), None, pool.ctypes.data, picks.ctypes.data, count, size
        )
        harness.check(status == 0, "writev")


def reader(pipe: Connection, case: str) -> None:
    destination = harness.words(harness.DESTINATION_BYTES)
    own_pool = harness.words(harness.POOL_BYTES) if case == "memcpy" else destination
    pid, address, base = pipe.recv()
    peer = socket.create_connection(address)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def prepare(size: int, count: int) -> harness.Read:
        def memcpy(picks: harness.Picks) -> None:
            loops.by_memcpy(
                destination.ctypes.data, own_pool.ctypes.data, picks.ctypes.data, count, size
            )

        def readv(picks: harness.Picks) -> None:
            status = loops.by_iovec(
                pid, destination.ctypes.data, base, picks.ctypes.data, count, size
            )
            harness.check(status == 0, "process_vm_readv")

        def tcp(picks: harness.Picks) -> None:
            peer.sendall(np.array([size, count], np.int64).tobytes() + picks.tobytes())
            receive(peer, destination, size * count)

        return {"memcpy": memcpy, "readv": readv, "tcp": tcp}[case]

    harness.measure(case, pid, destination, prepare)


if __name__ == "__main__":
    harness.main(lender, reader)
