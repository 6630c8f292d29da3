"""A target for scripts/bench-audit: a server that answers its own clients as fast as it can.

It leaks 60 MB a minute, so that the auditor also pauses it for its Python stacks. It prints its
requests a second after as many seconds as its argument says.
"""

import asyncio
import json
import sys
import time

REQUEST = json.dumps({"messages": [{"role": "user", "content": "word " * 200}] * 8}).encode()
USERS = 16
kept: list[bytes] = []


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while line := await reader.readline():
        words = [message["content"].split() for message in json.loads(line)["messages"]]
        writer.write(json.dumps({"tokens": sum(map(len, words))}).encode() + b"\n")


async def leak() -> None:
    while True:
        kept.append(b"x" * 100_000)
        await asyncio.sleep(0.1)


async def ask(port: int, until: float) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answers = 0
    while time.monotonic() < until:
        writer.write(REQUEST + b"\n")
        await reader.readline()
        answers += 1
    return answers


async def main(seconds: float) -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    leaking = asyncio.create_task(leak())
    print("ready", flush=True)
    await asyncio.sleep(2)
    until = time.monotonic() + seconds
    answers = await asyncio.gather(*(ask(port, until) for _ in range(USERS)))
    print(round(sum(answers) / seconds), flush=True)
    await leaking


asyncio.run(main(float(sys.argv[1])))
