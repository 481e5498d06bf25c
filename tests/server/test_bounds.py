"""No client can take the server's memory, time or connections. `benchmarks/bounded.py` measures the same cases."""

import asyncio
import os
import re
import resource
import select
import shutil
import signal
import socket
from collections import Counter
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path
from unittest.mock import Mock

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from core.errors import RequestError
from core.messages import Media, Request
from core.messages.sampling_params import SamplingParams
from core.messages.wire import decode_commands, encode_commands
from core.server.client import submission
from core.server.client.submission import Submission
from core.text.frontend import Prompt
from tests.support.server import CONTEXT, PATIENCE_S, Server, error_of, wait_for

HI = [{"role": "user", "content": "Hi"}]
MAX_CONNECTIONS, MAX_QUEUED = 24, 2


@pytest.fixture(scope="module")
def limited(checkpoint):
    """A server with few connections, a short queue, and a KV pool that holds two prompts of 3,000 tokens."""
    flags = f"--max-connections {MAX_CONNECTIONS} --request-read-timeout 2 --max-queued-requests {MAX_QUEUED}"
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        server = Server(checkpoint[0], "--skip-tokenizer-init", "--max-total-tokens", CONTEXT, *flags.split())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with server:
        yield server.ready()
        assert "Traceback" not in server.log


def connect(server):
    return socket.create_connection((server.http.base_url.host, server.http.base_url.port), PATIENCE_S)


def status_of(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status


def test_the_samples_of_a_prompt_share_one_copy_of_its_media():
    media = tuple(
        Media("audio", start, start + 1, bytes([start % 2]) * 10**5, bytes([start % 2])) for start in range(4)
    )
    requests = [Request(each, [1] * 4, SamplingParams(), 1, [], media=media) for each in range(128)]
    encoded = encode_commands(requests)
    decoded = decode_commands(encoded)
    assert decoded == requests and len(encoded) < 3 * 10**5
    assert len({id(each.data) for request in decoded for each in request.media}) == 2


def test_too_many_top_logprobs_are_refused_by_name(server):
    sampling = {"n": 8, "max_new_tokens": 8000}
    for route, param, body in [
        ("/v1/completions", "max_tokens", {"prompt": "Hi", "n": 128, "max_tokens": 8000, "logprobs": 100}),
        (
            "/v1/chat/completions",
            "max_completion_tokens",
            {"messages": HI, "n": 128, "max_completion_tokens": 8000, "logprobs": True, "top_logprobs": 100},
        ),
        (
            "/generate",
            "max_new_tokens",
            {"text": ["Hi"] * 3, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 100},
        ),
    ]:
        error = error_of(server.http.post(route, json=body))
        assert error["param"] == param and error["message"].startswith(param) and "16,777,216" in error["message"]


@pytest.mark.parametrize(("count", "max_tokens"), [(1, None), (128, 2**24 // 12_800)])
def test_an_unset_max_tokens_shrinks_to_fit_the_top_logprobs(count, max_tokens):
    assert [each.max_tokens for each in submitted(Prompt([1]), SamplingParams(logprobs=100), count)] == [
        max_tokens
    ] * count


def test_decoded_media_count_towards_a_limit_once_for_all_samples(monkeypatch):
    monkeypatch.setattr(submission, "MAX_MEDIA_BYTES", 2**20)
    clip = Media("audio", 0, 1, bytes(2**20), b"")
    assert len(submitted(Prompt([1], (clip,)), SamplingParams(), 128)) == 128
    with pytest.raises(RequestError, match="2 MiB once decoded; the limit is 1 MiB"):
        submitted(Prompt([1], (clip, clip)), SamplingParams(), 1)


def submitted(prompt, params, count):
    """Return the parameters with which a `Submission` starts each sample."""
    frontend = Mock(context_length=2**17, start=lambda _, own, *__: own)
    collected = Submission(Mock(frontend=frontend))
    asyncio.run(collected.add(prompt, params, count, None))
    return collected.generations


def test_a_stuck_compilation_delays_no_other_grammar_and_ends_with_its_client(server):
    def constrained(regex):
        return server.post("/v1/completions", prompt="Hi", regex=regex)["choices"][0]["text"]

    assert constrained("cached") == "cached"
    idle = {pid for pid in server.processes if b"grammar" in Path(f"/proc/{pid}/cmdline").read_bytes()}
    for pid in idle:
        os.kill(pid, signal.SIGSTOP)
    with ExitStack() as stack:
        for pid in idle:
            # The padding takes the body past the size at which uvicorn stops reading from the socket.
            stack.enter_context(server.unanswered("/v1/completions", prompt="Hi", regex=str(pid), pad="a" * 2**17))
        wait_for(lambda: all(has_unread_input(pid) for pid in idle))
        assert [constrained("cached"), constrained("new")] == ["cached", "new"]
    wait_for(lambda: not idle & set(server.processes))


def has_unread_input(pid):
    pipe = os.open(f"/proc/{pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    try:
        return bool(select.select([pipe], [], [], 0)[0])
    finally:
        os.close(pipe)


def test_the_soft_limit_on_open_files_is_raised(limited):
    soft, hard = resource.prlimit(limited.process.pid, resource.RLIMIT_NOFILE)
    assert soft == hard


def test_connections_past_the_limit_are_refused_by_name_but_get_health_checks(limited):
    with ExitStack() as stack, httpx.Client(base_url=limited.http.base_url, trust_env=False, timeout=60) as late:
        limited.http.get("/health")
        with limited.streaming("/generate", **endless()):
            for _ in range(MAX_CONNECTIONS - 1):
                stack.enter_context(limited.unanswered("/flush_cache?timeout=3600"))
            assert "24 connections (--max-connections)" in error_of(late.post("/generate", json={}), 503)["message"]
            assert late.get("/health").status_code == 200
            assert "Refusing connections" in limited.log
            stack.close()
            wait_for(lambda: late.get("/v1/models").status_code == 200)
            assert re.search(r'endpoint="/generate".*status_code="503"', late.get("/metrics").text)


def test_a_client_that_never_finishes_its_request_is_cut_off(limited):
    health = b"GET /health HTTP/1.1\r\nHost: here\r\n"
    with connect(limited) as idle, connect(limited) as silent, connect(limited) as later, connect(limited) as body:
        for connection in (idle, later):
            connection.sendall(health + b"\r\n")
            assert status_of(connection) == 200
        later.sendall(health)
        body.sendall(b"POST /generate HTTP/1.1\r\nHost: here\r\nContent-Length: 100\r\n\r\n{")
        assert (silent.recv(1), later.recv(1), status_of(body)) == (b"", b"", 408)
        idle.sendall(health + b"\r\n")
        assert status_of(idle) == 200


def endless(first_token=1, prompt_tokens=1, n=1):
    sampling = {"max_new_tokens": CONTEXT - 8 - prompt_tokens, "ignore_eos": True, "n": n}
    return {"input_ids": [first_token] * prompt_tokens, "sampling_params": sampling, "stream": True}


@pytest.mark.parametrize(("distinct_prompts", "accepted"), [(12, 2 + MAX_QUEUED), (1, 12)])
def test_a_burst_fills_the_kv_pool_and_the_queue_exactly(limited, distinct_prompts, accepted):
    """Prompts that share their prefix all fit, which only the engine can know."""
    assert limited.flush(PATIENCE_S).status_code == 200
    (engine,) = set(limited.processes) - {limited.process.pid}
    os.kill(engine, signal.SIGSTOP)  # So that the whole burst arrives before any report of the engine's.
    with ExitStack() as stack:
        try:
            bodies = [endless(1 + index % distinct_prompts, 3000) for index in range(12)]
            burst = [stack.enter_context(limited.unanswered("/generate", **body)) for body in bodies]
            limited.http.get("/health")
        finally:
            os.kill(engine, signal.SIGCONT)
        assert Counter(map(status_of, burst)) == Counter({200: accepted, 503: 12 - accepted})


def test_a_batch_that_overfills_an_idle_servers_pool_and_queue_gets_400(limited):
    assert limited.flush(PATIENCE_S).status_code == 200
    body = endless(prompt_tokens=3000) | {"input_ids": [[token] * 3000 for token in range(1, 6)]}
    assert "--max-queued-requests" in error_of(limited.http.post("/generate", json=body))["message"]


def test_a_model_that_can_answer_nothing_says_so_in_its_log_and_its_health(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "model")
    for shard in folder.glob("*.safetensors"):
        if (name := "model.layers.0.mlp.down_proj.weight") in (tensors := load_file(shard)):
            tensors[name][0, 0] = torch.nan
            save_file(tensors, shard)
    with Server(folder, "--skip-tokenizer-init") as server:
        assert "not finite" in error_of(server.ready().http.get("/health"), 503)["message"]
        assert re.search("can answer nothing.*not finite", server.log)
        for _ in range(3):
            error_of(server.http.post("/generate", json={"input_ids": [1]}), 500)
        assert "A request failed" in server.log and server.http.get("/ready").status_code == 503
