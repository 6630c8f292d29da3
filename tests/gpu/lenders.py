"""A lender in a child process, and the memory that both sides use.

DEVICE=cpu runs everything on host memory, which tests this harness where there is no GPU.
"""

import contextlib
import multiprocessing
import os
from importlib import metadata
from pathlib import Path

import torch

import kvtransfer

DEVICE = os.getenv("DEVICE", "cuda")
TIMEOUT_SECONDS = 60
NIXL = f"nixl_cu{(torch.version.cuda or '12').split('.')[0]}"


def use_nixls_ucx():
    """Unless another is named, kvtransfer uses the UCX in NIXL's wheel, which has CUDA."""
    libraries = Path(str(metadata.distribution(NIXL).locate_file(f"{NIXL}.libs")))
    os.environ.setdefault("KVTRANSFER_UCX_LIBRARY", str(next(libraries.glob("libucp-*"))))


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def numbered(size, device):
    """Memory in which the 8-byte word `i` holds `i`."""
    words = torch.arange(size // 8, dtype=torch.int64, device=device)
    synchronize()
    return words


def blank(size, device):
    words = torch.full((size // 8,), -1, dtype=torch.int64, device=device)
    synchronize()
    return words


class KvTransferLender:
    def __init__(self, size, device, page_size, planes=(0,)):
        self.node = kvtransfer.Node("ucx", checksums=False)
        self.pool = self.node.register(numbered(size, device), page_size, planes=planes)

    def lend(self, blocks):
        return self.pool.lend(blocks, holds=b"").ticket

    def ledger(self):
        return kvtransfer.ledger()


def _serve(pipe, environment, kind, arguments):
    os.environ.update(environment)
    instance = kind(*arguments)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(instance, method)(*arguments))


class Child:
    """Makes `kind(*arguments)` in a new process. `call` runs one of its methods there."""

    def __init__(self, kind, *arguments, **environment):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, environment, kind, arguments), daemon=True
        )
        self.process.start()
        theirs.close()

    def call(self, method, *arguments):
        self._pipe.send((method, arguments))
        assert self._pipe.poll(TIMEOUT_SECONDS), f"the child did not answer {method}"
        return self._pipe.recv()

    def close(self):
        self.process.kill()
        self.process.join()


def child(kind, *arguments, **environment):
    return contextlib.closing(Child(kind, *arguments, **environment))
