"""A vLLM plug-in that makes the worker leak while the file in KVGATE_TEST_LEAK_SWITCH exists."""

import os
import time

BYTES_PER_SECOND = 8 << 20
kept = []


def register():
    from vllm.v1.worker.cpu_worker import CPUWorker

    execute_model = CPUWorker.execute_model
    last_step = time.monotonic()

    def execute_and_leak(*arguments, **options):
        nonlocal last_step
        seconds = min(time.monotonic() - last_step, 2)
        last_step = time.monotonic()
        if os.path.exists(os.environ["KVGATE_TEST_LEAK_SWITCH"]):
            kept.append(b"x" * int(BYTES_PER_SECOND * seconds))  # leak
        return execute_model(*arguments, **options)

    CPUWorker.execute_model = execute_and_leak
