"""Stops decode's worker past its lease while prefill reuses the blocks, on real engines."""

import json
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from cluster import send
from servers import GREEDY

ROUTES = ["completions", "chat/completions", "messages", "responses"]
CASES = [(route, stream) for route in ROUTES for stream in (False, True)]
WORDS = ["mango", "piano", "river", "candle", "garden", "pencil", "window", "rocket"]


def prompt_for(word, repeats=20):
    """Over 128 tokens, so that decode caches a whole block of it."""
    return f"Ann: my word is {word}.\n" * repeats + "Ann: my word is"


def body_for(route, prompt, tokens):
    if route == "completions":
        return {**GREEDY, "prompt": prompt, "max_tokens": tokens}
    messages = [{"role": "user", "content": prompt}]
    if route == "responses":
        return {"model": "smol", "temperature": 0, "input": messages, "max_output_tokens": tokens}
    return {**GREEDY, "messages": messages, "max_tokens": tokens}


def text_of(reply):
    """Of a whole reply or an event, on any route. None if it reports a failure."""
    if reply.get("error") or reply.get("type") == "response.failed":
        return None
    if "choices" in reply:
        parts = [it.get("message") or it.get("delta") or it for it in reply["choices"]]
        return "".join(part.get("content") or part.get("text") or "" for part in parts)
    if reply.get("type") == "response.output_text.delta":
        return reply["delta"]
    if reply.get("type") == "content_block_delta":
        return reply["delta"]["text"]
    messages = reply.get("output") or [reply]
    return "".join(part["text"] for message in messages for part in message.get("content", []))


def ask(url, case, prompt, tokens=10, **more):
    """The answer's text, or None for an error."""
    route, stream = case
    got = send(f"{url}/v1/{route}", {**body_for(route, prompt, tokens), "stream": stream, **more})
    reply = got.body.decode()
    if got.status != 200:
        assert got.status >= 500, reply
        return None
    events = [line[5:] for line in reply.splitlines() if line.startswith("data: {")]
    texts = [text_of(json.loads(event)) for event in (events if stream else [reply])]
    return None if None in texts else "".join(texts)


def ask_all(url, prompts, **more):
    with ThreadPoolExecutor(len(CASES)) as pool:
        return list(pool.map(lambda case, prompt: ask(url, case, prompt, **more), CASES, prompts))


def new_prompts():
    """One for each case. No cache has their first block."""
    return [f"Note {uuid.uuid4().int % 10**6}.\n{prompt_for(word)}" for word in WORDS]


@contextmanager
def stopped(pid):
    """Stops one process of a server. Its API server goes on."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def ask_during(stall, url, prompts, meanwhile):
    """Sends every case at once into `stall`, which lasts until `meanwhile` returns."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        with stall:
            pairs = zip(CASES, prompts, strict=True)
            asked = [pool.submit(ask, url, case, prompt) for case, prompt in pairs]
            meanwhile()
        return [answer.result() for answer in asked]
