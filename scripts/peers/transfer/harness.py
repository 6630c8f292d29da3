"""What every case of bench-transfer shares: a reader pulls blocks from a lender's 1 GiB pool.

Each round draws fresh random blocks and lands them in one contiguous buffer. Every byte is
checked, outside the timed window. CPU is user plus system time of both processes.
"""

import ctypes
import json
import mmap
import multiprocessing
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import NoReturn, TextIO

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Picks = NDArray[np.int64]
Read = Callable[[Picks], None]
Role = Callable[[Connection, str], None]

POOL_BYTES = 1 << 30
UNITS = {None: 1, "KiB": 1 << 10, "MiB": 1 << 20}
PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None)
results: TextIO


def parse_shape(text: str) -> tuple[int, int]:
    """'32KiB:2048' is 2048 blocks of 32768 bytes."""
    if match := re.fullmatch(r"(\d+)(KiB|MiB)?:(\d+)", text):
        size, count = int(match[1]) * UNITS[match[2]], int(match[3])
        if size % 8 == 0 and 0 < size * count <= POOL_BYTES:
            return size, count
    sys.exit(f"SHAPES: {text!r} is not like 32KiB:2048 (whole 8-byte words, 1 GiB at most)")


SHAPES = [
    parse_shape(text) for text in (os.getenv("SHAPES") or "4KiB:8192 32KiB:2048 1MiB:64").split()
]
DESTINATION_BYTES = max(size * count for size, count in SHAPES)
ROUNDS = int(os.getenv("ROUNDS", "15"))
SHAPE_SECONDS = float(os.getenv("SHAPE_SECONDS", "4"))


def words(size: int) -> Words:
    """Touched anonymous memory on small pages, in which word i holds i."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    array, step = np.frombuffer(memory, np.uint64), 1 << 20
    for start in range(0, len(array), step):
        end = min(start + step, len(array))
        array[start:end] = np.arange(start, end, dtype=np.uint64)
    return array


def check(ok: bool, what: str) -> None:
    if not ok:
        raise RuntimeError(f"{what} failed")


def cpu_seconds(lender_pid: int) -> float:
    """The CPU time of this process and the lender together."""
    clock = ctypes.c_int()
    check(
        libc.clock_getcpuclockid(lender_pid, ctypes.byref(clock)) == 0, "reading the lender's clock"
    )
    return time.process_time() + time.clock_gettime(clock.value)


def measure_shape(
    lender_pid: int, destination: Words, read: Read, size: int, count: int
) -> tuple[float, float, bool]:
    """Returns GB/s, CPU seconds per GB, and whether every byte was right."""
    rng = np.random.default_rng(1)
    received = destination[: size * count // 8].reshape(count, -1)
    offsets = np.arange(size // 8, dtype=np.uint64)

    def one_round() -> tuple[float, float, bool]:
        picks = rng.choice(POOL_BYTES // size, count, replace=False)
        received.fill(2**64 - 1)
        cpu, start = cpu_seconds(lender_pid), time.perf_counter()
        read(picks)
        wall, cpu = time.perf_counter() - start, cpu_seconds(lender_pid) - cpu
        expected = picks.astype(np.uint64)[:, None] * (size // 8) + offsets
        return wall, cpu, np.array_equal(received, expected)

    *_, warm_up_right = one_round()
    rounds: list[tuple[float, float, bool]] = []
    deadline = time.monotonic() + SHAPE_SECONDS
    while len(rounds) < ROUNDS and (len(rounds) < 3 or time.monotonic() < deadline):
        rounds.append(one_round())
    walls, cpus, rights = zip(*rounds, strict=True)
    gb = size * count / 1e9
    return gb / statistics.median(walls), statistics.mean(cpus) / gb, warm_up_right and all(rights)


def measure(
    case: str, lender_pid: int, destination: Words, prepare: Callable[[int, int], Read]
) -> NoReturn:
    """Reports every shape, then exits. prepare(size, count) returns the timed read."""
    before = cpu_seconds(lender_pid)
    time.sleep(0.5)
    idle_cores = (cpu_seconds(lender_pid) - before) / 0.5
    status = 0
    for size, count in SHAPES:
        speed, cost, verified = measure_shape(
            lender_pid, destination, prepare(size, count), size, count
        )
        line = {
            "case": case,
            "block_size": size,
            "blocks": count,
            "gb_per_s": round(speed, 3),
            "cpu_s_per_gb": round(cost, 3),
            "idle_cores": round(idle_cores, 2),
            "verified": verified,
        }
        print(json.dumps(line), file=results, flush=True)
        status |= not verified
    os._exit(status)  # The NIXL wheel crashes in a destructor on a normal exit.


def child(role: Role, pipe: Connection, case: str) -> None:
    global results
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # UCX logs to stdout, which is for results alone.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    role(pipe, case)


def main(lender: Role, reader: Role) -> None:
    """Runs lender(pipe, case) and reader(pipe, case) in two fresh processes, until one ends."""
    case = sys.argv[1]
    context = multiprocessing.get_context("spawn")
    roles = zip((lender, reader), context.Pipe(), strict=True)
    children = [
        context.Process(target=child, args=(role, pipe, case), daemon=True) for role, pipe in roles
    ]
    for process in children:
        process.start()
    wait(
        [process.sentinel for process in children], timeout=60 + len(SHAPES) * (SHAPE_SECONDS + 30)
    )
    children[1].join(1)
    status = children[1].exitcode
    for process in children:
        process.kill()
        process.join()
    if status != 0:
        sys.exit(f"bench-transfer: {case} failed or timed out")
