"""Measure what LoRA costs: one batch on the base model alone, and the same batch spread over many random adapters.

Two engines start at once, one without LoRA, and are timed in turn. For Qwen3-8B they take about 90 GB together, so give
`--in-turn` on a smaller GPU.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from core import Engine, SamplingParams
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings


def write_adapters(model: str, folder: Path, count: int, rank: int) -> dict[str, Path]:
    """Write random adapters in PEFT's format, for every module of the model that can take one."""
    planning = run_planner(make_settings({"model_path": model, "enable_lora": True}, {}), discover(), to_serve=True)
    if not (planning.plan and planning.plan.lora):
        raise SystemExit(to_text(planning))
    sizes = {}
    for module, (rows, columns) in planning.plan.lora.shapes.items():
        sizes[f"base_model.model.{module}.lora_A.weight"] = rank, columns
        sizes[f"base_model.model.{module}.lora_B.weight"] = rows, rank
    # Drawing every value would take longer than the measurement, so tensors are windows of one pool.
    pool = (0.02 * torch.randn(2 * max(rows * columns for rows, columns in sizes.values()))).bfloat16()
    paths = {f"adapter{number}": folder / str(number) for number in range(count)}
    for path in paths.values():
        path.mkdir()
        (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
        tensors = {
            name: pool[random.randrange(len(pool) // 2) :][: rows * columns].view(rows, columns).clone()
            for name, (rows, columns) in sizes.items()
        }
        save_file(tensors, path / "adapter_model.safetensors")
    return paths


def timed(engine: Engine, args: argparse.Namespace, names: list[str | None], output: int) -> tuple[float, list[Any]]:
    """Run the batch from a cold prefix cache. Returns its seconds, and the first tokens of each reply."""
    rng, vocabulary = random.Random(0), min(engine.plan.model.vocab_size, 30_000)
    prompts = [[rng.randrange(vocabulary) for _ in range(args.prompt)] for _ in range(args.requests)]
    adapters = [names[number % len(names)] for number in range(args.requests)]
    engine.flush_cache()
    start = time.perf_counter()
    outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=output, ignore_eos=True), adapters)
    return time.perf_counter() - start, [each.token_ids[:16] for each in outputs]


def serve(args: argparse.Namespace, with_lora: bool, parent: Connection) -> None:
    """Start an engine, wait for the parent's word, and send back the times of the prompts and of the whole batch."""
    length = args.prompt + args.output
    flags = {"context_length": length + 16, "max_total_tokens": args.requests * (length + 64)}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        paths = write_adapters(args.model, Path(folder), args.adapters, args.rank) if with_lora else {}
        lora: dict[str, Any] = {"lora_paths": paths, "max_loras_per_batch": args.adapters} if paths else {}
        engine = Engine(args.model, skip_tokenizer_init=True, max_running_requests=args.requests, **flags, **lora)
    names: list[str | None] = [*paths] or [None]
    parent.send("ready")
    parent.recv()
    prefill, _ = timed(engine, args, names, 1)  # This also moves the adapters into their slots.
    parent.send((prefill, *timed(engine, args, names, args.output)))
    parent.poll(None)  # Exiting now would disturb the other engine's timing.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in {"adapters": 16, "rank": 16, "requests": 64, "prompt": 1024, "output": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--in-turn", action="store_true", help="hold one engine at a time")
    parser.add_argument("--scratch", help="where to write the adapters")
    args, context, began = parser.parse_args(), multiprocessing.get_context("spawn"), time.perf_counter()

    def start(with_lora: bool) -> tuple[Any, Connection]:
        own, theirs = context.Pipe()
        process = context.Process(target=serve, args=(args, with_lora, theirs), daemon=True)
        process.start()
        theirs.close()  # So that `recv` fails if the process dies.
        return process, own

    started = {} if args.in_turn else {each: start(each) for each in (False, True)}
    results = {}
    for with_lora, label in ((False, "base"), (True, f"{args.adapters} adapters of rank {args.rank}")):
        process, pipe = started.get(with_lora) or start(with_lora)
        try:
            pipe.recv()
            if started and not with_lora:
                started[True][1].poll(None)  # The other engine must not be starting up while this one is timed.
            pipe.send("go")
            prefill, total, _ = results[with_lora] = pipe.recv()
        except EOFError:
            print(f"{label}: the engine failed", flush=True)
            continue
        speed, step_ms = args.requests * args.output / total, 1e3 * (total - prefill) / max(args.output - 1, 1)
        elapsed = time.perf_counter() - began
        steps = f"prompts {prefill:.2f} s, {step_ms:.2f} ms a decode step"
        print(f"{label}: {speed:,.0f} tokens/s; {steps} ({elapsed:.0f} s in)", flush=True)
        if args.in_turn:
            pipe.close()
            process.join()
    if len(results) == 2:
        changed = sum(base != adapted for base, adapted in zip(results[False][2], results[True][2], strict=True))
        kept = results[False][1] / results[True][1]
        print(f"LoRA keeps {kept:.3f} of the base's speed, and changes {changed} of {args.requests} replies")
    for process, pipe in started.values():
        pipe.close()
        process.join()


if __name__ == "__main__":
    main()
