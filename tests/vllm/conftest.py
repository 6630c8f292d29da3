"""The right answers, and a decode that stalls."""

import pytest
from cluster import Handler, send, serving
from servers import DECODE, SINGLE, answers_of, real_vllm


@pytest.fixture(scope="session")
def right():
    """A single instance's answers. It is stopped again, to leave its core and memory free."""
    with real_vllm.running("single"):
        return answers_of(SINGLE)


class StallOnce(Handler):
    """Stands before decode, and keeps the first POST to itself until its sender leaves."""

    def do_GET(self, body=None):
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = send(DECODE, body, headers, self.path)
        self.answer(reply.body, reply.status, reply.getheader("content-type", "text/plain"))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.server.held:
            return self.do_GET(body)
        self.server.held = body
        self.rfile.read()


@pytest.fixture
def stalling():
    with serving(StallOnce, held=None) as server:
        yield server
