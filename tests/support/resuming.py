"""Kills the decode of open streams, on real engines, and compares what their clients get."""

import os
import random
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

from cluster import workers_of
from servers import DECODE, GREEDY, PAIR, SINGLE, client_of, complete, metric, seconds_until

ROLES = {DECODE: "decode", SINGLE: "single"}
KILLS = int(os.getenv("KILLS", "3"))
TOKENS = 56
SESSION = {"x-session": "all on one decode"}
STREAM = {**GREEDY, "max_tokens": TOKENS, "stream": True, "extra_headers": SESSION}
STREAM["stream_options"] = {"include_usage": True}
# The first answer has characters of several tokens.
PROMPTS = [
    "日本語の文章: 猫が好きです。猫が好きです。猫が好きです。",
    "Once upon a time, by the river,",
]
FLAGS = (
    "--resume-max 1 --decode-policy consistent_hash --session-header x-session "
    f"{PAIR} --decode {SINGLE}"
)


def openai_stream(create, **request):
    """Yields each event's id, text and counts of tokens."""
    for chunk in create(**STREAM, **request):
        choice = chunk.choices[0] if chunk.choices else None
        text = choice and (choice.delta.content if hasattr(choice, "delta") else choice.text)
        usage = chunk.usage and (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
        yield chunk.id, text or "", usage


def completion(url, prompt, **more):
    return openai_stream(client_of(url).completions.create, prompt=prompt, **more)


def read(stream, on_event):
    """Returns the stream's text and counts."""
    ids, text, usage = set(), "", None
    for event_id, piece, counts in stream:
        ids.add(event_id)
        text, usage = text + piece, counts or usage
        on_event()
    assert len(ids) == 1
    return text, usage


def has_recovered(gateway):
    """A restarted worker's breaker closes only when a request has tried it."""
    complete(gateway.url, "a", max_tokens=1, extra_headers={"x-session": uuid.uuid4().hex})
    return all(it["is_healthy"] and not it["breaker_open"] for it in workers_of(gateway))


def kill_once(gateway, streams, pid_of, at_event):
    """Kills their decode once each stream has had `at_event` events. Returns its role too."""
    arrivals = [threading.Semaphore(0) for _ in streams]
    with ThreadPoolExecutor() as pool:
        pairs = zip(streams, arrivals, strict=True)
        reading = [pool.submit(read, stream(), events.release) for stream, events in pairs]
        assert all(events.acquire(timeout=120) for events in arrivals for _ in range(at_event))
        (victim,) = (
            ROLES[it["url"]] for it in workers_of(gateway) if it["url"] in ROLES and it["load"]
        )
        os.killpg(pid_of(victim), signal.SIGKILL)
        return victim, [stream.result() for stream in reading]


def check_streams_outlive_their_decode(gateway, streams, engine, knobs):
    """`knobs` make the engine's single server a second decode."""
    right, rng = [read(stream(), lambda: None) for stream in streams], random.Random(1)
    for kill in range(KILLS):
        seconds_until(lambda: has_recovered(gateway))
        victim, answers = kill_once(gateway, streams, engine.pid_of, rng.randint(2, TOKENS // 2))
        assert answers == right
        if kill + 1 < KILLS:
            engine("down", victim)
            engine("up", victim, **knobs)
    assert metric(gateway.metrics_url, "kvgate_resumes_total", "resumed") == KILLS * len(streams)
