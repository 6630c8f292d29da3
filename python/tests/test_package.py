import gc
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import kvtransfer

PAGE = 64


def plan(rule):
    return f"version = 1\nfault = [{{{rule}}}]"


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Peer:
    """Eight blocks, each filled with `first` plus its number."""

    def __init__(self, node, first):
        self.node = node
        self.memory = bytearray(first + index // PAGE for index in range(8 * PAGE))
        self.pool = node.register(self.memory, PAGE)

    def blocks(self):
        return list(self.memory[::PAGE])


@pytest.fixture(params=["quic", "tcp", "ucx"])
def pair(request):
    try:
        lender = kvtransfer.Node(request.param)
    except kvtransfer.TransportError as error:
        if os.getenv("CI"):
            raise
        pytest.skip(str(error))
    with lender, kvtransfer.Node(request.param) as reader:
        yield Peer(lender, 0), Peer(reader, 100)


def test_the_manuals_example_prints_what_the_manual_says():
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    example, output = re.search(r"```python\n(.*?)```\n\n```\n(.*?)```", manual, re.S).groups()
    example += "import sys; assert not {'torch', 'vllm'} & set(sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", example], text=True) == output


def test_fewer_blocks_get_the_last_ones(pair):
    lender, reader = pair
    lease = lender.pool.lend([7, 1, 4], holds=b"a")
    record = reader.pool.read(lease.ticket, [2, 0], holds=b"a", request_id="r").wait(30)
    assert (record.request_id, record.blocks, record.bytes) == ("r", 2, 2 * PAGE)
    assert reader.blocks()[:4] == [4, 101, 1, 103]
    lease.wait(30)


@pytest.mark.parametrize(
    ("rule", "holds", "outcome"),
    [
        ("kind = 'flip_bit'", b"a", "checksum"),
        ("kind = 'lost_peer', limit = 1, time = '0s'", b"a", "transport"),
        ("kind = 'delay', time = '0s'", b"another prompt", "mismatch"),
    ],
)
def test_a_failed_read_says_why_and_frees_the_lease(pair, rule, holds, outcome):
    lender, reader = pair
    reader.node.set_faults(plan(rule))
    lease = lender.pool.lend([1], holds=b"a")
    with pytest.raises(kvtransfer.TransferError) as caught:
        reader.pool.read(lease.ticket, [0], holds=holds).wait(30)
    assert caught.value.outcome == outcome
    lease.wait(20)


def test_a_cancelled_read_is_done_only_after_its_late_write(pair):
    lender, reader = pair
    reader.node.set_faults(plan("kind = 'late_write', time = '200ms'"))
    read = reader.pool.read(lender.pool.lend([1], holds=b"").ticket, [0], holds=b"")
    until(lambda: any(region["holders"]["operation"] for region in kvtransfer.ledger()["regions"]))
    with pytest.raises(TimeoutError):
        read.wait(0.01)
    read.cancel()
    until(read.done)
    assert reader.blocks()[:2] == [0xA5, 101]


def test_a_wait_lets_other_threads_run(pair):
    lender, reader = pair
    lease, waiting = lender.pool.lend([1], holds=b""), threading.Event()
    releaser = threading.Thread(target=lambda: waiting.wait() and reader.node.release(lease.ticket))
    releaser.start()
    interval = sys.getswitchinterval()
    # Now only a wait that lets go of the GIL gives the other thread a turn.
    sys.setswitchinterval(100)
    try:
        waiting.set()
        lease.wait(20)
    finally:
        sys.setswitchinterval(interval)
        releaser.join()


def certify(folder):
    """Makes a new authority in the folder, and a certificate that it has signed."""
    folder.mkdir()
    new_key = "openssl req -x509 -days 1 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    leaf = "-addext basicConstraints=CA:false -addext subjectAltName=DNS:kvgate"
    for rest in (
        "-subj /CN=authority -keyout ca.key -out ca",
        f"-subj /CN=kvgate {leaf} -CA ca -CAkey ca.key -keyout key -out cert",
    ):
        subprocess.run(f"{new_key} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return {f"cluster_{name}": folder / name for name in ("cert", "key", "ca")}


def test_a_node_takes_up_a_renewed_certificate(tmp_path):
    good = certify(tmp_path / "lender")
    stale = certify(tmp_path / "reader")
    with kvtransfer.Node("tcp", **good) as lending, kvtransfer.Node("tcp", **stale) as reading:
        lender = Peer(lending, 0)
        reader = Peer(reading, 100)

        def can_read():
            # A read that fails may have used up its ticket.
            lease = lender.pool.lend([3], holds=b"")
            try:
                return reader.pool.read(lease.ticket, [0], holds=b"").wait(30)
            except kvtransfer.TransferError:
                return False

        assert not can_read()
        for name, path in stale.items():
            path.write_bytes(good[name].read_bytes())
        until(can_read)
        assert reader.blocks()[0] == 3


def test_a_region_keeps_its_buffer_until_its_last_lease_ends():
    def is_listed():
        return any(region["owner"] == "kept" for region in kvtransfer.ledger()["regions"])

    with kvtransfer.Node("quic") as node:
        memory = bytearray(PAGE)
        lease = node.register(memory, PAGE, owner="kept").lend([0], holds=b"")
        gc.collect()
        with pytest.raises(BufferError):
            memory.clear()
        assert is_listed()
        node.release(lease.ticket)
        until(lambda: not is_listed())


class OnGpu:
    """As much of a tensor as `register` looks at."""

    device = type("Device", (), {"type": "cuda"})
    nbytes = PAGE

    def data_ptr(self):
        return 4096

    is_contiguous = untyped_storage = data_ptr


def test_mistakes_are_typed_and_named():
    with kvtransfer.Node("quic", checksums=False) as node:
        pool = node.register(bytearray(PAGE), PAGE)
        mistakes = [
            (ValueError, "writable", lambda: node.register(b"constant", 1)),
            (kvtransfer.RegisterError, "fit", lambda: node.register(bytearray(8), 8, blocks=2)),
            (kvtransfer.RegisterError, "use ucx", lambda: node.register(OnGpu(), PAGE)),
            (IndexError, "past the end", lambda: pool.lend([1], holds=b"")),
            (ValueError, "not a ticket", lambda: pool.read("{}", [0], holds=b"")),
            (kvtransfer.PlanError, "flip_bit", lambda: node.set_faults(plan("kind = 'flip'"))),
            (ValueError, "unknown value `udp`", lambda: kvtransfer.Node("udp")),
            (ValueError, "named twice", lambda: pool.lend([0, 0], holds=b"")),
            (ValueError, "rail_hosts", lambda: kvtransfer.Node("tcp", rail_hosts=[""])),
            (ValueError, "lease_seconds", lambda: kvtransfer.Node(lease_seconds=0)),
            (kvtransfer.TransportError, "verbs", lambda: kvtransfer.Node("verbs", rdma_device="x")),
        ]
        for kind, words, mistake in mistakes:
            with pytest.raises(kind, match=words):
                mistake()
    with pytest.raises(kvtransfer.Error, match="closed"):
        pool.lend([0], holds=b"")
