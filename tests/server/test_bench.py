"""`core bench`, against core and against a server that misbehaves."""

import json
import resource
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.planning.conftest import core  # noqa: F401

SMALL = "--requests 6 --concurrency 3 --input-tokens 8 --output-tokens 5 --vocabulary 200"
WHOLE = (
    b'data: {"choices": [{"text": "a", "finish_reason": "stop"}]}\n\n'
    b'data: {"usage": {"prompt_tokens": 8, "completion_tokens": 1}}\n\n'
)


@pytest.fixture
def bench(core, monkeypatch):  # noqa: F811
    monkeypatch.delenv("CORE_API_KEY", raising=False)
    return lambda *arguments: core("bench", *arguments)


@pytest.fixture
def stranger():
    """A faulty server: it holds requests until three are open, refuses the second, and cuts off the fourth."""
    seen, lock, trio = [], threading.Lock(), threading.Barrier(3, timeout=60)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with lock:
                seen.append((self.headers["authorization"], body))
                status, content = {2: (503, b'{"error": {"message": "full"}}'), 4: (200, b"")}.get(
                    len(seen), (200, WHOLE)
                )
            trio.wait()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_it_counts_what_core_counted(bench, server):
    status, output, _ = bench(str(server.http.base_url), SMALL, "--shared-prefix 40 --json")
    figures = json.loads(output)
    assert (status, figures["model"], figures["succeeded"]) == (0, "org/tiny", 6)
    assert (figures["input_tokens"], figures["output_tokens"]) == (6 * 48, 6 * 5)
    assert 0 < figures["cached_tokens"] <= 5 * 40
    assert figures["latency_ms"]["first_token"]["p50"] <= figures["latency_ms"]["whole_request"]["p50"]


def test_chat_at_a_rate_gives_a_table(bench, server):
    status, output, _ = bench(str(server.http.base_url), SMALL, "--api chat --rate 200")
    rows = {line[:18].strip(): line[18:].split() for line in output.splitlines()}
    assert status == 0 and rows["output tokens"][0] == "30" and len(rows["first token"]) == 5


def test_a_workload_that_the_server_refuses_stops_at_the_warm_up(bench, server):
    status, output, errors = bench(str(server.http.base_url), SMALL, "--vocabulary 1,000,000")
    assert (status, output) == (1, "") and "HTTP 400: prompt has the token id" in errors


def test_failures_are_counted_by_cause_and_the_key_is_sent_but_not_shown(bench, stranger):
    url, seen = stranger
    status, output, _ = bench(url, SMALL, "--model m --no-warm-up --allow-eos --api-key sesame --json")
    figures = json.loads(output)
    assert (status, figures["succeeded"], figures["output_tokens"]) == (1, 4, 4)
    assert figures["failures"] == {"HTTP 503: full": 1, "the stream ended without a finish_reason": 1}
    assert {(key, "ignore_eos" in body) for key, body in seen} == {("Bearer sesame", False)} and "sesame" not in output


def test_at_a_rate_the_warm_up_is_a_seconds_requests_and_not_the_whole_run(bench, stranger):
    url, seen = stranger
    bench(url, "--model m --requests 6 --rate 2.5 --input-tokens 8 --output-tokens 9 --seed 1")
    assert [body["max_tokens"] for _, body in seen] == [8] * 3 + [9] * 6


def test_it_may_open_more_connections_than_the_shell_allows_files(bench, stranger):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, before[1]))
        bench(stranger[0], "--model m --no-warm-up --requests 3 --concurrency 1000")
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_server_that_is_silent_or_absent_is_named(bench):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for each, cause in ((silent, "silent for longer than --timeout"), (deaf, "Cannot connect")):
            status, _, errors = bench(url := f"127.0.0.1:{each.getsockname()[1]}", "--timeout 0.5")
            assert status == 1 and url in errors and cause in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("http://me:sesame@127.0.0.1", "a key goes in --api-key"),
        ("ftp://127.0.0.1", "must be like"),
        ("127.0.0.1:port", "must be like"),
        ("--input-tokens 9-3", "smaller number first"),
        ("--requests 0", "above 0"),
        ("--rate nan", "above 0"),
        ("--requests 1,000,000 --input-tokens 1,000", "lower --requests"),
        ("--requests 100,000,000 --input-tokens 1", "lower --requests"),
        ("--api-key 'ses\name'", "line break"),
    ],
)
def test_a_mistaken_command_sends_nothing(bench, monkeypatch, arguments, cause):
    monkeypatch.setattr("aiohttp.ClientSession._request", lambda *_, **__: pytest.fail("it sent a request"))
    status, _, errors = bench(arguments)
    assert status == 2 and cause in errors and "sesame" not in errors
