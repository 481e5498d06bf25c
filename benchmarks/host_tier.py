"""Measure the host KV tier: how fast a long prefix comes back from it, and what it costs a full batch.

Two engines start at once, one without the tier, and are timed in turn. For Qwen3-8B they take about 75 GB together. In
the batch, replies differ in length and new requests replace those that end, so that copies run beside the decoding.
"""

import argparse
import multiprocessing
import random
import statistics
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

from core import Engine, Output, SamplingParams


def greedy(tokens: int, **others: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **others)


def random_prompt(engine: Engine, length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(min(engine.plan.model.vocab_size, 30_000)), k=length)


def timed(engine: Engine, prompts: list[list[int]], params: Any) -> tuple[float, list[Output]]:
    start = time.perf_counter()
    outputs = engine.generate(prompts, params)
    return time.perf_counter() - start, outputs


@torch.inference_mode()
def evict(engine: Engine) -> None:
    """Empty the device's prefix cache, and zero its memory so that only a copy from the host can give right tokens."""
    loop: Any = engine._loop
    while loop.step() or not loop.idle:
        pass
    runtime = torch.get_device_module("cuda" if engine.plan.on_gpu else "cpu")
    runtime.synchronize()
    loop.scheduler.pool.flush()
    for buffers in loop._runner.buffers.groups.values():
        for each in buffers:
            each.rows.zero_()
    runtime.synchronize()


def prefix(engine: Engine, args: argparse.Namespace) -> Any:
    """Time a long prompt cold, on a device hit and on a host hit. Returns the reply, from the host if there is one."""

    def first_token() -> float:
        return timed(engine, [prompt], greedy(1))[0]

    def reply() -> Any:
        (output,) = engine.generate([prompt], greedy(16, logprobs=0))
        return output.cached_tokens, output.token_ids, [each.value for each in output.logprobs]

    prompt, cold, loads = random_prompt(engine, args.prefix + 15, -1), [], []
    for _ in range(2):
        engine.flush_cache()
        cold.append(first_token())
    warm, from_device = min(first_token() for _ in range(3)), reply()
    if not engine.plan.kv.host:
        return from_device
    for _ in range(3):
        evict(engine)
        loads.append(first_token())
    evict(engine)
    from_host, load, prefill = reply(), statistics.median(loads), min(cold)
    times = f"prefill {1e3 * prefill:.0f} ms, device hit {1e3 * warm:.0f} ms, host hit {1e3 * load:.0f} ms"
    print(f"{from_host[0]:,} cached tokens: {times} (first {1e3 * loads[0]:.0f}), {load / prefill:.2f} of the prefill")
    print(f"tokens and logprobs from the host equal those from the device: {from_host == from_device}", flush=True)

    evict(engine)
    next(running := engine.stream(prompt[-8:], greedy(args.output)))
    seconds = first_token()
    print(
        f"beside a running request: {1e3 * seconds:.0f} ms, in which it got {len(next(running).token_ids)} tokens",
        flush=True,
    )
    for _ in running:
        pass
    return from_host


def batch(engine: Engine, args: argparse.Namespace) -> Any:
    """Run twice as many requests as run at once. Returns the tokens per second, and the replies."""
    count, rng = 2 * args.requests, random.Random(0)
    prompts = [random_prompt(engine, args.prompt, seed) for seed in range(count)]
    params = [greedy(rng.randint(args.output // 3, 5 * args.output // 3)) for _ in range(count)]
    engine.generate(prompts[: args.requests // 4], greedy(4))
    engine.flush_cache()
    seconds, outputs = timed(engine, prompts, params)
    return sum(each.completion_tokens for each in outputs) / seconds, [each.token_ids for each in outputs]


def serve(args: argparse.Namespace, with_tier: bool, parent: Connection) -> None:
    """Start an engine, and run each part at the parent's word. A part that fails gives None."""
    longest = args.prompt + 2 * args.output
    flags: dict[str, Any] = {"context_length": max(longest, args.prefix + 64), "max_running_requests": args.requests}
    flags["max_total_tokens"] = max(args.requests * longest, args.prefix + 2 * longest)
    flags |= {"enable_hierarchical_cache": True, "hicache_size": args.size} if with_tier else {}
    engine = Engine(args.model, skip_tokenizer_init=True, **flags)
    parent.send("ready")
    for part in (prefix, batch):
        parent.recv()
        try:
            parent.send(part(engine, args))
        except Exception:
            traceback.print_exc()
            parent.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in {"prefix": 16_000, "requests": 64, "prompt": 1024, "output": 384}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--size", type=float, default=6, help="the tier's size in GB")
    args, context, began = parser.parse_args(), multiprocessing.get_context("spawn"), time.perf_counter()

    def start(with_tier: bool) -> Connection:
        own, theirs = context.Pipe()
        context.Process(target=serve, args=(args, with_tier, theirs), daemon=True).start()
        theirs.close()  # So that `recv` fails if the process dies.
        return own

    def ask(pipe: Connection, part: str | None) -> Any:
        try:
            if part:
                pipe.send(part)
            return pipe.recv()
        except (EOFError, OSError):
            return None

    pipes = [start(True), start(False)]
    print(f"engines: {[ask(each, None) for each in pipes]} ({time.perf_counter() - began:.0f} s in)", flush=True)
    tiered, plain = (ask(each, "prefix") for each in pipes)
    if tiered and plain:
        print(f"the reply from the host equals a plain engine's: {tiered[:2] == plain[:2]}", flush=True)
    tiered, plain = (ask(each, "batch") for each in pipes)
    if tiered and plain:
        speeds = f"{plain[0]:,.0f} tokens/s without the tier, {tiered[0]:,.0f} with it"
        same = sum(ours == theirs for ours, theirs in zip(tiered[1], plain[1], strict=True))
        print(f"{args.requests} requests: {speeds}, a cost of {1 - tiered[0] / plain[0]:.1%}")
        print(f"{same} of {len(plain[1])} replies are the same ({time.perf_counter() - began:.0f} s in)")


if __name__ == "__main__":
    main()
