"""CUDA memory between two processes, with every byte checked. Run it with `scripts/test --gpu`."""

import os
import re
import statistics
import subprocess
import time

import numpy as np
import peers
import pytest
import torch
from peers import DEVICE, TIMEOUT_SECONDS, KvTransferLender, NixlLender, blank, child

import kvtransfer

peers.use_nixls_ucx()

LAYERS, BLOCKS, PAGE = 4, 64, 32 << 10
CACHE_BYTES = LAYERS * BLOCKS * PAGE
PLANES = [layer * BLOCKS * PAGE for layer in range(LAYERS)]
POOL_BYTES = 1 << 30
SHAPES = [(4 << 10, 8192), (32 << 10, 2048), (1 << 20, 64)]
DESTINATION_BYTES = max(size * count for size, count in SHAPES)
RUNS, ROUNDS = 3, 9
EXPANDABLE_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# kvtransfer sets this itself. Without it, NIXL 1.5.1 uses TCP on a host that has no NVLink.
DIRECT_GETS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it means nothing on host memory")


def until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def by_layer(words):
    return words.cpu().view(LAYERS, BLOCKS, -1)


class Reader:
    """A cache laid out by layers, as vLLM's is."""

    def __init__(self, device):
        self.memory = blank(CACHE_BYTES, device)
        self.node = kvtransfer.Node("ucx", checksums=False)
        self.pool = self.node.register(self.memory, PAGE, planes=PLANES)

    def read(self, ticket, lent, into):
        """Returns the lane, once `into` holds the `lent` blocks and nothing else has changed."""
        expected = by_layer(self.memory).clone()
        expected[:, into] = by_layer(peers.numbered(CACHE_BYTES, "cpu"))[:, lent]
        record = self.pool.read(ticket, into, holds=b"").wait(TIMEOUT_SECONDS)
        assert torch.equal(by_layer(self.memory), expected)
        return record.lane

    def close(self):
        self.node.close()


def lender_of_layers(device=DEVICE, **environment):
    return child(KvTransferLender, CACHE_BYTES, device, PAGE, PLANES, **environment)


def read_scattered_blocks(lender, reader):
    rng = np.random.default_rng(1)
    lanes = set()
    for count in (1, 7, BLOCKS):
        lent = rng.permutation(BLOCKS)[:count].tolist()
        into = rng.permutation(BLOCKS)[:count].tolist()
        lanes.add(reader.call("read", lender.call("lend", lent), lent, into))
    until(lambda: lender.call("ledger")["blocks_in_use"] == 0)
    return lanes


@needs_gpu
@pytest.mark.parametrize(
    ("environment", "lane", "protocol"),
    [
        ({}, "cuda_ipc", "zero-copy"),
        # As between two hosts that have no GPUDirect RDMA.
        ({"UCX_TLS": "tcp,cuda_copy"}, "tcp_staged", "software emulation"),
        # The endpoint has a cuda_ipc lane here, but UCX cannot map this memory.
        (EXPANDABLE_SEGMENTS, "tcp_staged", "software emulation"),
    ],
    ids=["by default", "without cuda_ipc", "with expandable segments"],
)
def test_the_record_names_the_lane_that_ucx_took(environment, lane, protocol, capfd):
    with (
        lender_of_layers(**environment) as lender,
        child(Reader, DEVICE, UCX_PROTO_INFO="y", **environment) as reader,
    ):
        assert read_scattered_blocks(lender, reader) == {lane}
    printed = capfd.readouterr().out
    protocols = re.findall(r"ucp_get\* into cuda.*?\.\.inf \| (.*?) +\|", printed, re.DOTALL)
    assert set(protocols) == {protocol}, printed


@needs_gpu
@pytest.mark.parametrize(("source", "destination"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_blocks_cross_between_host_and_gpu(source, destination):
    with lender_of_layers(source) as lender, child(Reader, destination) as reader:
        assert "cuda_ipc" not in read_scattered_blocks(lender, reader)


class Registrar:
    def refusal(self):
        with kvtransfer.Node("ucx", checksums=False) as node:
            with pytest.raises(kvtransfer.RegisterError) as caught:
                node.register(blank(PAGE, DEVICE), PAGE)
        return str(caught.value)


@needs_gpu
def test_a_ucx_that_is_denied_cuda_refuses_the_memory_at_once():
    with child(Registrar, UCX_TLS="tcp") as registrar:
        assert "UCX_TLS" in registrar.call("refusal")


def test_a_reader_outlives_cancelled_reads_and_a_killed_lender():
    reader = Reader(DEVICE)
    everything = list(range(BLOCKS))
    for _ in range(2):
        with lender_of_layers() as lender:
            for round_number in range(20):
                read = reader.pool.read(lender.call("lend", everything), everything, holds=b"")
                time.sleep(round_number * 1e-4)
                read.cancel()
                until(read.done)
            reader.read(lender.call("lend", everything[::-1]), everything[::-1], everything)
            until(lambda lender=lender: lender.call("ledger")["blocks_in_use"] == 0)
            orphan = lender.call("lend", everything)
        with pytest.raises(kvtransfer.TransferError):
            reader.pool.read(orphan, everything, holds=b"").wait(TIMEOUT_SECONDS)
        until(lambda: not kvtransfer.ledger()["peers"])
    assert kvtransfer.ledger()["blocks_in_use"] == 0
    reader.close()


@needs_gpu
def test_a_dead_lenders_memory_returns_to_the_gpu():
    """Or a restarted prefill finds its GPU full. UCX maps a GPU's first lender differently."""
    memory = blank(PAGE, DEVICE)
    with kvtransfer.Node("ucx", checksums=False) as node:
        pool = node.register(memory, PAGE)
        free_bytes, _ = torch.cuda.mem_get_info()
        for _ in range(2):
            with child(KvTransferLender, POOL_BYTES, DEVICE, PAGE) as lender:
                record = pool.read(lender.call("lend", [0]), [0], holds=b"").wait(TIMEOUT_SECONDS)
                assert record.lane == "cuda_ipc"
                assert free_bytes - torch.cuda.mem_get_info()[0] >= POOL_BYTES
            until(lambda: free_bytes - torch.cuda.mem_get_info()[0] < POOL_BYTES // 2)


@needs_gpu
def test_doctor_finds_nothing_wrong_with_the_gpu():
    doctor = subprocess.run([os.environ["KVGATE"], "doctor"], capture_output=True, text=True)
    lines = (doctor.stdout + doctor.stderr).splitlines()
    about_the_gpu = [line for line in lines if re.search("GPU|CUDA|NVML", line)]
    assert about_the_gpu == ["ok   GPU memory: this UCX can move it"]


def median_speed(memory, size, count, read):
    """GB/s of the median round. `read(picks)` fills `memory` with those blocks of the pool."""
    rng = np.random.default_rng(1)
    received = memory[: size * count // 8].view(count, -1)
    offsets = torch.arange(size // 8, device=DEVICE)
    seconds = []
    for _ in range(1 + ROUNDS):
        picks = rng.choice(POOL_BYTES // size, count, replace=False)
        received.fill_(-1)
        peers.synchronize()
        start = time.perf_counter()
        read(picks)
        seconds.append(time.perf_counter() - start)
        first_words = torch.from_numpy(picks).to(DEVICE)[:, None] * (size // 8)
        assert torch.equal(received, first_words + offsets)
    return size * count / 1e9 / statistics.median(seconds[1:])


class PoolLender(KvTransferLender):
    """One pool, registered once for each block size."""

    def __init__(self):
        self.node = kvtransfer.Node("ucx", checksums=False)
        self.memory = peers.numbered(POOL_BYTES, DEVICE)

    def use_blocks_of(self, size):
        self.pool = self.node.register(self.memory, size)


class NixlReader:
    """NIXL's side of the comparison, timed as vLLM uses it: make_prepped_xfer, post, poll."""

    def __init__(self, metadata, base):
        self.memory = blank(DESTINATION_BYTES, DEVICE)
        self.agent = peers.start_nixl("reader", self.memory, progress_thread=False)
        self.agent.add_remote_agent(metadata)
        self.base = base

    def speed(self, size, count):
        agent = self.agent
        local = peers.nixl_descriptors(agent, "", self.memory.data_ptr(), size, count)
        remote = peers.nixl_descriptors(agent, "lender", self.base, size, POOL_BYTES // size)
        into = np.arange(count, dtype=np.int32)

        def read(picks):
            handle = agent.make_prepped_xfer("READ", local, into, remote, picks.astype(np.int32))
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"
            handle.release()

        return median_speed(self.memory, size, count, read)


def kvtransfer_speed(lender, pool, memory, size, count):
    into = list(range(count))

    def read(picks):
        pool.read(lender.call("lend", picks.tolist()), into, holds=b"").wait(TIMEOUT_SECONDS)

    return median_speed(memory, size, count, read)


def test_speed_beside_nixl():
    """kvtransfer's time includes lending, the ticket's trip through a pipe, claim and commit."""
    memory = blank(DESTINATION_BYTES, DEVICE)
    with (
        child(PoolLender) as lender,
        child(NixlLender, POOL_BYTES, **DIRECT_GETS) as nixl_lender,
        child(NixlReader, *nixl_lender.call("describe"), **DIRECT_GETS) as nixl_reader,
        child(NixlReader, *nixl_lender.call("describe")) as stock_reader,
        kvtransfer.Node("ucx", checksums=False) as node,
    ):
        print(f"\nGB/s on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'host memory'}")
        for size, count in SHAPES:
            lender.call("use_blocks_of", size)
            pool = node.register(memory, size)
            ours, nixls, stocks = [], [], []
            for _ in range(RUNS):
                ours.append(kvtransfer_speed(lender, pool, memory, size, count))
                nixls.append(nixl_reader.call("speed", size, count))
                stocks.append(stock_reader.call("speed", size, count))
            print(
                f"{size >> 10:>5} KiB blocks: kvtransfer {np.median(ours):.2f}, "
                f"NIXL with direct gets {np.median(nixls):.2f}, NIXL {np.median(stocks):.2f}"
            )
