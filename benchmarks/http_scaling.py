"""Measure the HTTP process's time and memory per token, at typical sizes and with each size ten times larger.

The application is called as uvicorn calls it, but without a socket. A scripted engine replies with reasoning, content
and a tool call, a third each. Every client keeps up, so each token is its own event.
"""

import asyncio
import gc
import json
import random
import time
import tracemalloc
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine_scaling import LOADS, ROUNDS, RUNNING, Load
from serving import tiny_model
from tokenizers.pre_tokenizers import ByteLevel

from core.messages import Command, Details, Event, Request, StepOutput
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.server.client.dispatcher import Dispatcher
from core.server.client.service import Service
from core.server.protocols.app import make_app
from core.text.frontend import Frontend, TextSettings

WORDS = ["the", "request", "is", "naïve", "and", "its", "reply", "long,"]
STOPS = ["the end", "request:", "\n\n\n", "and so on"]
TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
KINDS = ["chat", "whole chat", "completions", "generate", "cumulative"]


class ScriptedEngine:
    def __init__(self, script: list[int], expected: int) -> None:
        self._script = script
        self._expected = expected
        self._waiting: deque[int] = deque()
        self.all_arrived = asyncio.Event()
        self._steps = self._play()

    def send(self, replica: int, commands: list[Command]) -> None:
        self._waiting.extend(each.id for each in commands if isinstance(each, Request))
        if len(self._waiting) == self._expected:
            self.all_arrived.set()

    async def receive(self) -> list[Event]:
        await asyncio.sleep(0)
        return [next(self._steps, StepOutput({}, {}))]

    def _play(self) -> Iterator[StepOutput]:
        special = {0: Details(prefilled=True), len(self._script) - 1: Details(finish_reason="length")}
        while running := [self._waiting.popleft() for _ in range(min(RUNNING, len(self._waiting)))]:
            for index, token in enumerate(self._script):
                details = dict.fromkeys(running, special[index]) if index in special else {}
                yield StepOutput({each: [token] for each in running}, details)


def words(length: int) -> str:
    """Return random words that total about `length` bytes, which is as many tokens in the byte-level tokenizer."""
    return " ".join(random.Random(0).choices(WORDS, k=length)).encode()[:length].decode(errors="ignore")


def request_of(kind: str, load: Load) -> tuple[str, dict[str, Any]]:
    prompt = words(load.prompt)
    if "chat" in kind:
        body = {"messages": [{"role": "user", "content": prompt}], "tools": [TOOL], "stop": STOPS}
        return "/v1/chat/completions", body | {"stream": kind == "chat"}
    if kind == "completions":
        return "/v1/completions", {"prompt": prompt, "max_tokens": load.stream, "stop": STOPS, "stream": True}
    sampling = {"max_new_tokens": load.stream, "stop": STOPS}
    return "/generate", {"text": prompt, "sampling_params": sampling, "stream": True}


async def call(app: Any, route: str, content: bytes) -> bytes:
    """Send one request to the ASGI app, and return the last bytes of its response."""
    incoming, sent = asyncio.Queue(), deque(maxlen=3)
    incoming.put_nowait({"type": "http.request", "body": content})

    async def send(message: dict[str, Any]) -> None:
        sent.append(message.get("body", b""))
        assert message.get("status", 200) == 200

    await app({"type": "http", "method": "POST", "path": route, "query_string": b"", "headers": []}, incoming.get, send)
    return b"".join(sent)[-200:]


async def run(model: Path, kind: str, load: Load, traced: bool) -> tuple[float, float, float]:
    """Run one load. Return microseconds per prompt token, microseconds per output token, and peak bytes per token."""
    flags = {"model_path": str(model), "device": "cpu", "reasoning_parser": "qwen3"}
    settings = make_settings(flags | {"incremental_streaming_output": kind != "cumulative"}, {})
    result = run_planner(settings, registry := discover(), to_serve=True)
    frontend = Frontend(result.plan, TextSettings.from_settings(settings), registry.chat_formats)
    count = RUNNING + load.queued
    text = words(load.stream // 3 - 28)
    tool_call = json.dumps({"name": "note", "arguments": {"text": text}}, ensure_ascii=False)
    script = frontend.encode(f"<think>{text}</think>{text}<tool_call>{tool_call}</tool_call>")
    engine, service = ScriptedEngine(script, count), asyncio.get_running_loop().create_future()
    dispatcher = Dispatcher(engine, result.plan.layout, RUNNING, None)
    service.set_result(Service(result, result.plan, frontend, dispatcher, 0, 0))
    app, (route, body) = make_app(service, None, 0), request_of(kind, load)
    gc.collect()
    gc.freeze()

    if traced:
        tracemalloc.start()
    start, content = time.process_time(), json.dumps(body).encode()
    async with asyncio.TaskGroup() as group:
        calls = [group.create_task(call(app, route, content)) for _ in range(count)]
        await engine.all_arrived.wait()
        arrived, dispatching = time.process_time(), group.create_task(dispatcher.run())
        endings = await asyncio.gather(*calls)
        dispatching.cancel()
    end, peak = time.process_time(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not any(b'"error"' in each for each in endings), endings[0]
    prompts, replies = count * load.prompt, count * len(script)
    return 1e6 * (arrived - start) / prompts, 1e6 * (end - arrived) / replies, peak / (prompts + replies)


def main() -> None:
    print(f"{'route':14}{'ten times':12}{'µs a prompt token':>20}{'µs a reply token':>20}{'peak bytes a token':>20}")
    context = max(each.prompt + each.stream for each in LOADS.values()) + 1000
    with tiny_model(context, sorted(ByteLevel.alphabet())) as model:
        for kind in KINDS:
            for name, load in LOADS.items():
                rounds = [asyncio.run(run(model, kind, load, traced=False)) for _ in range(ROUNDS)]
                prompt, reply, _ = map(min, zip(*rounds, strict=True))
                held = asyncio.run(run(model, kind, load, traced=True))[2]
                print(f"{kind:14}{name:12}{prompt:20.2f}{reply:20.1f}{held:20.1f}", flush=True)


if __name__ == "__main__":
    main()
