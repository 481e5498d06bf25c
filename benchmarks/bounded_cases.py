"""The costly requests of `bounded.py`. Each function takes a scale, and returns a client that says what it got."""

import base64
import json
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException
from io import BytesIO
from typing import Any

import numpy as np
import soundfile
from serving import Server, receive, send

Client = Callable[[Server], str]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
PROMPT_S = 2.0
"""How long a small request may take beside the costly ones."""


def _encoded(body: Any) -> bytes:
    return json.dumps(body).encode()


def _outcome(connection: HTTPConnection, refusal: str | None = None) -> str:
    """Read a response, which must be a 200, or else a 400 that holds `refusal`."""
    response = connection.getresponse()
    if refusal:
        if response.status != 400 or refusal not in (text := response.read().decode()):
            raise HTTPException(f"status {response.status}, not a 400 that says {refusal!r}")
        return f"400: {json.loads(text)['error']['message']}"
    size, tail = 0, b""
    while piece := response.read(2**20):
        size, tail = size + len(piece), (tail + piece[-1000:])[-1000:]
    if response.status != 200 or b'{"error":' in tail:
        raise HTTPException(f"status {response.status}: {tail!r}")
    return f"200, {size / 2**20:.1f} MiB"


def _posting(route: str, body: Any, refusal: str | None = None) -> Client:
    content = _encoded(body)

    def client(server: Server) -> str:
        with closing(server.connect()) as connection:
            send(connection, route, content)
            return _outcome(connection, refusal)

    return client


def _promptly(server: Server, what: str, route: str, body: Any) -> str:
    start = time.monotonic()
    server.post(route, body)
    if (seconds := time.monotonic() - start) > PROMPT_S:
        raise HTTPException(f"{what} took {seconds:.2f} s")
    return f"{what} took {seconds:.2f} s"


def _scored_chat(n: int, max_tokens: int, top: int, **more: Any) -> dict[str, Any]:
    lengths = {"n": n, "max_tokens": max_tokens, "ignore_eos": True}
    return {"messages": HI, "logprobs": True, "top_logprobs": top, **lengths, **more}


def silent_clips(scale: float) -> Client:
    soundfile.write(file := BytesIO(), np.zeros(30 * 16_000), 16_000, format="FLAC")
    clip = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "flac"},
    }
    messages = [{"role": "user", "content": [clip] * 12}]
    return _posting(CHAT, {"messages": messages, "n": round(128 * scale), "max_tokens": 1})


def endless_logprobs(scale: float) -> Client:
    return _posting(CHAT, _scored_chat(128, round(32_000 * scale), 100), refusal="top logprobs")


def many_logprobs(scale: float) -> Client:
    return _posting(CHAT, _scored_chat(16, round(500 * scale), 100))


def paused_reader(scale: float) -> Client:
    tokens = round(500 * scale)

    def client(server: Server) -> str:
        with closing(server.connect()) as connection:
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            send(connection, CHAT, _scored_chat(16, tokens, 20, stream=True))
            # This one starts later and is as long, so the stream's tokens have all piled up when it ends.
            server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True})
            return _outcome(connection)

    return client


def streamed_echo(scale: float) -> Client:
    prompt = np.random.default_rng(0).integers(0, 256, round(8000 * scale)).tolist()
    return _posting(COMPLETIONS, {"prompt": prompt, "echo": True, "logprobs": 100, "max_tokens": 1, "stream": True})


def abandoned_schemas(scale: float) -> Client:
    def schema(number: int) -> dict[str, Any]:
        patterns = {f"^k{number}_{each}_[a-z]+$": {"type": "integer"} for each in range(round(2000 * scale))}
        return {"type": "object", "patternProperties": patterns}

    def client(server: Server) -> str:
        plain = {"messages": HI, "max_tokens": 1, "response_format": {"type": "json_object"}}
        server.post(CHAT, plain)
        with ExitStack() as stack:
            for number in range(6):
                connection = stack.enter_context(closing(server.connect()))
                send(connection, CHAT, {"messages": HI, "max_tokens": 1, "json_schema": schema(number)})
            time.sleep(0.5)
            hit = _promptly(server, "a cached grammar", CHAT, plain)
        miss = {"messages": HI, "max_tokens": 1, "regex": f"a{{{round(100 * scale)}}}"}
        return f"{hit}; after the hang-ups, {_promptly(server, 'a new one', CHAT, miss)}"

    return client


def huge_tokenize(scale: float) -> Client:
    tokenize = _posting("/tokenize", {"prompt": "Hi there. " * round(800_000 * scale)})

    def client(server: Server) -> str:
        with ThreadPoolExecutor(6) as pool:
            calls = [pool.submit(tokenize, server) for _ in range(6)]
            time.sleep(scale)
            # Text this long is tokenized in a thread. The tokenizer drops the last character, leaving 800 tokens.
            small = _promptly(server, "an 800-token prompt", COMPLETIONS, {"prompt": "a" * 800 + "~" * 4000})
            return f"6 x {max(each.result() for each in calls)}; {small}"

    return client


def tool_history(scale: float) -> bytes:
    ids = [f"call_{each}" for each in range(round(16_000 * scale))]
    calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": "{}"}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "result " * 140} for each in reversed(ids)]
    return _encoded({"messages": [*HI, {"role": "assistant", "tool_calls": calls}, *results], "max_tokens": 1})


def tool_results(scale: float) -> Client:
    return _posting(CHAT, json.loads(tool_history(scale)), refusal="context")


def many_clients(scale: float) -> Client:
    def client(server: Server) -> str:
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(server.connect())) for _ in range(round(1300 * scale))]
            for connection in connections:
                connection.connect()
            with closing(server.connect()) as health:
                health.request("GET", "/health")
                receive(health)
            for connection in connections:
                send(connection, COMPLETIONS, {"prompt": "Hi", "max_tokens": 2})
            return f"{len([receive(each) for each in connections])} x 200; /health 200"

    return client
