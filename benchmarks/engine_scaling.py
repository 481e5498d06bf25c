"""Measure the engine's host time and memory per token, at typical sizes and with each size ten times larger.

The forward pass is stubbed out. What remains is the work of a GPU's host: decoding commands, overlap scheduling,
preparing inputs, planning Triton's attention and encoding the output.
"""

import os
import random
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import msgspec
import torch
from msgspec.structs import replace
from serving import ALPHABET, tiny_model

from core import Engine, SamplingParams, embedded
from core.engine.runner.forward import Forward, ForwardOutput, PrefillInputs
from core.engine.worker.loop import EngineLoop
from core.engine.worker.startup.build import build
from core.messages import Request

RUNNING, ROUNDS = 16, 2


@dataclass(frozen=True)
class Load:
    prompt: int = 2000
    stream: int = 300
    queued: int = 32


LOADS = {"usual": Load(), "prompt": Load(prompt=20_000), "stream": Load(stream=3000), "queue": Load(queued=320)}


@dataclass
class NoDevice:
    """Stands in for the forward pass: it runs no model, and counts the prefilled tokens."""

    prefilled: int = 0

    def __call__(self, decode_rows: torch.Tensor, prefill: PrefillInputs | None) -> ForwardOutput:
        self.prefilled += len(prefill.tokens) if prefill else 0
        tokens = prefill.sampled_rows if prefill else decode_rows
        return ForwardOutput(tokens, tokens, tokens, tokens)


def make_loop(model: Path, load: Load) -> EngineLoop:
    """Build an engine loop whose batch is limited by KV pages, so that the head of the queue always lacks memory."""
    length, factory = load.prompt + load.stream, "core.backends.triton.attention.gqa:make_kernel"
    flags = {"context_length": length, "max_total_tokens": RUNNING * length, "chunked_prefill_size": 2048}
    with patch.object(embedded, "build"):
        plan = Engine(model, device="cpu", skip_tokenizer_init=True, max_running_requests=256, **flags).plan
    bindings = tuple(replace(each, factory=factory) if each.phase else each for each in plan.bindings)
    return build(replace(plan, bindings=bindings, overlap=True))


def run(loop: EngineLoop, commands: list[bytes]) -> tuple[float, float]:
    """Run the requests. Return microseconds per prefilled token, recomputed ones included, and per decode-only step."""
    loop.flush_cache()
    start, decoding_s, decodes = time.process_time(), 0.0, 0
    with patch.object(Forward, "__call__", device := NoDevice()):
        for command in commands:
            loop.add(msgspec.msgpack.decode(command, type=Request))
        while not loop.idle:
            before, prefilled = time.process_time(), device.prefilled
            msgspec.msgpack.encode(output := loop.step())
            if output and not output.details and device.prefilled == prefilled:
                decoding_s, decodes = decoding_s + time.process_time() - before, decodes + 1
    return 1e6 * (time.process_time() - start - decoding_s) / device.prefilled, 1e6 * decoding_s / decodes


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # For the probe.
    rng, params = random.Random(0), SamplingParams()
    print(f"{'ten times':12}{'µs a prompt token':>20}{'µs a decode step':>20}{'peak bytes a token':>20}")
    with tiny_model(max(each.prompt + each.stream for each in LOADS.values())) as model:
        for name, load in LOADS.items():
            prompts = [rng.choices(range(len(ALPHABET)), k=load.prompt) for _ in range(RUNNING + load.queued)]
            commands = [msgspec.msgpack.encode(Request(n, p, params, load.stream, [])) for n, p in enumerate(prompts)]
            loop = make_loop(model, load)
            prefill, decode = map(min, zip(*[run(loop, commands) for _ in range(ROUNDS)], strict=True))
            tracemalloc.start()
            run(loop, commands)
            held = tracemalloc.get_traced_memory()[1] / (len(commands) * (load.prompt + load.stream))
            tracemalloc.stop()
            print(f"{name:12}{prefill:20.3f}{decode:20.0f}{held:20.1f}", flush=True)


if __name__ == "__main__":
    main()
