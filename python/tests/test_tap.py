"""The tap on the real NIXL and Mooncake, with no engine. Each case runs in a process of its own."""

import gc
import inspect
import logging
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import kvtransfer

ENVIRONMENT = {"KVTRANSFER_TAP": "1", "UCX_TLS": "tcp,self", "MC_FORCE_TCP": "1"}
SIZE = 1 << 16


def run(case, **environment):
    """Returns what it has logged."""
    done = subprocess.run(
        [sys.executable, __file__, case.__name__],
        env={**os.environ, **ENVIRONMENT, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def next_line():
    return f"test_tap.py:{inspect.stack()[1].lineno + 1}"


def listed(resource):
    return [entry for entry in kvtransfer.ledger()["peers"] if entry["resource"] == resource]


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
    return value


def quarters(memory):
    return [(part.ctypes.data, len(part), 0) for part in memory.reshape(4, -1)]


class Pair:
    """Two agents of NIXL. The lender's memory holds ones."""

    def __init__(self):
        import numpy
        from nixl_cu13._api import nixl_agent

        from kvtransfer.tap._nixl import advertised
        from kvtransfer.tap._process import setting, tap

        with setting(advertised, tap().listen("127.0.0.1")):
            self.lender = nixl_agent("lender")
        self.reader = nixl_agent("reader")
        self.source, self.target = numpy.ones(SIZE, "u1"), numpy.zeros(SIZE, "u1")
        self.lender.register_memory([(self.source.ctypes.data, SIZE, 0, "")], "DRAM")
        self.line = next_line()
        self.region = self.reader.register_memory([(self.target.ctypes.data, SIZE, 0, "")], "DRAM")
        self.peer = self.reader.add_remote_agent(self.lender.get_agent_metadata())
        self.lists = [
            self.reader.prep_xfer_dlist(name, quarters(memory), "DRAM")
            for name, memory in [("NIXL_INIT_AGENT", self.target), (self.peer, self.source)]
        ]

    def begin_read(self, request):
        from kvtransfer.tap._process import Request, current_request, setting

        (local, remote), every = self.lists, [0, 1, 2, 3]
        with setting(current_request, Request(request, needs_confirmation=True)):
            handle = self.reader.make_prepped_xfer("READ", local, every, remote, every, b"done")
        self.reader.transfer(handle)
        return handle

    def finish(self, handle):
        until(lambda: self.reader.check_xfer_state(handle) != "PROC")
        return self.reader.check_xfer_state(handle)


def nixl_entries():
    assert not any(name.startswith(("nixl", "mooncake")) for name in sys.modules)
    pair = Pair()
    region = kvtransfer.ledger()["regions"][1]
    assert pair.line in region["owner"].split(" < ")[0]
    described = [region[key] for key in ("address", "length", "memory", "transport")]
    assert described == [pair.target.ctypes.data, SIZE, "host", "nixl"]
    assert [len(listed(it)) for it in ("endpoint", "descriptor_list")] == [1, 2]

    handles = [pair.begin_read("unknown") for _ in range(3)]
    assert [pair.finish(handle) for handle in handles] and len(listed("transfer_handle")) == 3
    assert [it["transfers"] for it in kvtransfer.ledger()["regions"]] == [0, 3]
    pair.reader.release_xfer_handle(handles[0])
    handles[1].release()
    assert len(listed("transfer_handle")) == 1
    del handles, pair.lists
    pair.reader.remove_remote_agent(pair.peer)
    pair.reader.deregister_memory(pair.region)
    assert not kvtransfer.ledger()["peers"] and kvtransfer.ledger()["registered_bytes"] == SIZE
    del pair
    gc.collect()
    assert kvtransfer.ledger()["registered_bytes"] == 0


def nixl_confirmation():
    from kvtransfer.tap._process import tap

    pair = Pair()
    tap().hold(["kept", "freed"])
    assert pair.finish(pair.begin_read("kept")) == "DONE" and pair.target.all()
    assert until(pair.lender.get_new_notifs) == {"reader": [b"done"]}
    tap().release(["freed"])
    assert pair.finish(pair.begin_read("freed")) == "ERR"
    until(lambda: len(kvtransfer.ledger()["transfers"]) == 2)
    kept, freed = kvtransfer.ledger()["transfers"]
    assert kept.startswith("request=kept peer=lender;") and " outcome=expired " in freed
    assert f" outcome=ok transport=nixl lane=tcp blocks=0 bytes={SIZE} " in kept


def mooncake_pair():
    """A writer, a reader, and memory for each. The writer's holds ones."""
    import numpy
    from mooncake.engine import TransferEngine

    engines = TransferEngine(), TransferEngine()
    assert [it.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") for it in engines] == [0, 0]
    return *engines, (numpy.ones(SIZE, "u1"), numpy.zeros(SIZE, "u1"))


def mooncake_entries():
    from kvtransfer.tap._process import Request, are_on_device, current_request

    writer, reader, memory = mooncake_pair()
    source, target = (it.ctypes.data for it in memory)
    line = next_line()
    assert writer.register_memory(source, SIZE) == 0
    assert reader.batch_register_memory(capacities=[SIZE], buffer_addresses=[target]) == 0
    regions = kvtransfer.ledger()["regions"]
    assert [(it["address"], it["length"]) for it in regions] == [(source, SIZE), (target, SIZE)]
    assert line in regions[0]["owner"].split(" < ")[0]
    # A GPU's memory is also a range that the CPU cannot read.
    assert are_on_device([source, 4096]) == [False, True]

    peer = f"127.0.0.1:{reader.get_rpc_port()}"
    current_request.set(Request("room"))
    assert writer.batch_transfer_sync_write(peer, [source] * 2, [target, target + 8], [8, 8]) == 0
    batch = writer.batch_transfer_async_write(peer, [source], [target], [SIZE])
    assert len(listed("transfer_handle")) == 1 and writer.get_batch_transfer_status([batch]) == 0
    assert writer.transfer_sync_write("127.0.0.1:1", source, target, 8) != 0
    first, second, third = kvtransfer.ledger()["transfers"]
    assert " bytes=16 " in first and " pieces=2 " in first and f" bytes={SIZE} " in second
    assert " outcome=transport " in third
    assert [it["state"] for it in kvtransfer.ledger()["peers"]] == ["idle", "failed"]
    assert writer.unregister_memory(source) == 0 and reader.batch_unregister_memory([target]) == 0
    assert not kvtransfer.ledger()["regions"]


@pytest.mark.parametrize("case", [nixl_entries, nixl_confirmation, mooncake_entries])
def test_on_the_real_library(case):
    assert "could not" not in run(case)


def inject(rule):
    """Edits the plan's file, and waits until the tap has read it."""
    from kvtransfer.tap._faults import plan_changes

    before, edited = plan_changes(), Path(os.environ["KVTRANSFER_FAULTS"] + ".new")
    edited.write_text(f"version = 1\nfault = [{rule}]")
    edited.replace(os.environ["KVTRANSFER_FAULTS"])
    until(lambda: plan_changes() > before)


def check_faults(move, source, target):
    """`move` makes one transfer, and says whether the library reports success."""

    def wrong_bytes():
        assert (source == 1).all()
        return (target != 1).sum()

    def under(rule):
        inject(rule)
        target[:] = 0
        return move(), wrong_bytes()

    assert under("{kind = 'flip_bit'}") == (True, 1)
    assert under("{kind = 'short_read'}") == (True, SIZE // 4)
    assert under("{kind = 'queue_pair_error'}") == (False, SIZE)
    assert under("{kind = 'leak_region', size = '8KiB'}") == (True, 0)
    assert kvtransfer.ledger()["registered_bytes"] == 2 * SIZE + 8192
    for kind in ("delay", "freeze"):
        began = time.monotonic()
        assert under(f"{{kind = '{kind}', time = '400ms'}}") == (True, 0)
        assert time.monotonic() - began > 0.4
    assert under("{kind = 'lost_peer', limit = 1, time = '300ms'}") == (False, SIZE)
    until(move)
    assert not under("{kind = 'late_write', time = '100ms'}")[0]


def nixl_faults():
    from kvtransfer.tap import _faults, _process

    _faults.start("nixl", ["decode"], "127.0.0.1", moves_blocks=True, has_notifications=True)
    pair, notified = Pair(), []
    _process.tap().hold(["kept"])

    def count_notifications():
        # The tap does what it has put off when the engine next calls NIXL.
        pair.reader.get_new_notifs()
        notified.extend(pair.lender.get_new_notifs().get("reader", []))
        return len(notified)

    for rule in ("{kind = 'drop_message'}", "{kind = 'repeat_message'}"):
        inject(rule)
        assert pair.finish(pair.begin_read("kept")) == "DONE"
    inject("")
    until(lambda: count_notifications() >= 2)
    pair.reader.send_notif(pair.peer, b"last")
    until(lambda: count_notifications() and b"last" in notified)
    assert notified == [b"done", b"done", b"last"]

    inject("{kind = 'stall'}")
    stalled = pair.begin_read("kept")
    assert pair.reader.check_xfer_state(stalled) == "PROC"
    inject("")
    assert pair.finish(stalled) == "DONE"
    check_faults(lambda: pair.finish(pair.begin_read("kept")) == "DONE", pair.source, pair.target)
    until(lambda: count_notifications() and pair.target.all())
    inject("{kind = 'failed_registration'}")
    with pytest.raises(RuntimeError, match="failed_registration"):
        Pair()


def mooncake_faults():
    from kvtransfer.tap import _faults

    _faults.start("mooncake", ["prefill"], "127.0.0.1", moves_blocks=True)
    writer, reader, (source, target) = mooncake_pair()
    assert writer.register_memory(source.ctypes.data, SIZE) == 0
    assert reader.register_memory(target.ctypes.data, SIZE) == 0
    peer = f"127.0.0.1:{reader.get_rpc_port()}"
    sides = [[address for address, *_ in quarters(memory)] for memory in (source, target)]

    def write():
        return writer.batch_transfer_sync_write(peer, *sides, [SIZE // 4] * 4) == 0

    check_faults(write, source, target)
    until(target.all)
    inject("{kind = 'failed_registration'}")
    assert writer.register_memory(target.ctypes.data, SIZE) != 0


@pytest.mark.parametrize("case", [nixl_faults, mooncake_faults])
def test_it_follows_a_plans_file(case, tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text("version = 1\nfault = [{kind = 'stale_key'}]")
    # The tap lists the installed packages, and must get past one that has no metadata.
    (tmp_path / "broken-1.dist-info").mkdir()
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(tmp_path)]))
    log = run(case, KVTRANSFER_FAULTS=str(plan), PYTHONPATH=path)
    (refusal,) = (line for line in log.splitlines() if "refuses" in line)
    assert "stale_key" in refusal


def untouched():
    from nixl_cu13._api import nixl_agent

    assert not hasattr(nixl_agent.transfer, "__wrapped__")


def test_it_is_off_without_its_variable():
    run(untouched, KVTRANSFER_TAP="")


def other_versions():
    from mooncake.engine import TransferEngine
    from nixl_next._api import nixl_agent

    assert nixl_agent("a").name == "a" and not hasattr(nixl_agent.__init__, "__wrapped__")
    assert [TransferEngine().register_memory("another", "form") for _ in range(3)] == [0] * 3


def test_it_steps_aside_from_versions_that_it_does_not_know(tmp_path):
    modules = {
        "nixl_next/_api.py": """
            class nixl_agent:
                def __init__(self, agent_name, nixl_conf=None):
                    self.name = agent_name
        """,
        "mooncake/engine.py": """
            from functools import partial

            class AnyMethod(type):
                def __getattr__(cls, _):
                    return partial(lambda *_: 0)

            class TransferEngine(metaclass=AnyMethod): ...
        """,
    }
    for name, source in modules.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).with_name("__init__.py").touch()
        (tmp_path / name).write_text(textwrap.dedent(source))
    unknown, unobserved = run(other_versions, PYTHONPATH=str(tmp_path)).splitlines()
    assert "does not know this version of nixl_next._api" in unknown
    assert "could not observe TransferEngine.register_memory" in unobserved


if __name__ == "__main__":
    from importlib.metadata import entry_points

    logging.basicConfig()
    for group in ("vllm.general_plugins", "sglang.srt.plugins"):
        entry_points(group=group)["kvtransfer_tap"].load()()
    globals()[sys.argv[1]]()
    # NIXL's wheel can crash when a process exits, with or without the tap.
    os._exit(0)
