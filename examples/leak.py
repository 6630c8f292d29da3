"""A program with a leak, for trying `kvgate audit`. It stops by itself after a minute."""

import time

sessions: list[bytes] = []


def handle_request() -> None:
    sessions.append(b"x" * 100_000)


for _ in range(6000):
    handle_request()
    time.sleep(0.01)
