"""Profile the engine on a workload: time by kind of step, then by kernel within the costliest kinds.

This runs no HTTP server and no tokenizer, so any extra time that `compare.py` measures is spent in those.
"""

import argparse
import os
import shlex
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from unittest.mock import patch

import torch
from compare import WORKLOADS
from torch.profiler import DeviceType, ProfilerActivity, profile

from core import SamplingParams
from core.bench.workload import Workload
from core.cli.arguments import read_invocation
from core.engine.runner.launched import Launched, Started
from core.engine.runner.runner import Runner
from core.engine.step import Step, StepResult
from core.engine.worker.loop import EngineLoop
from core.engine.worker.startup.build import build
from core.messages import Request
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import discover
from core.planning.wording import table

IDLE = "(idle)"
PROFILED_KINDS, LISTED_KERNELS, NAME_WIDTH = 2, 20, 70


@dataclass(frozen=True)
class Timed:
    kind: str
    seconds: float
    """The time since the previous step ended."""
    waited: float
    """The part of `seconds` that the host spent waiting for the device."""


@dataclass(frozen=True)
class Ran:
    """One kernel launch in a profiler trace, with its times in microseconds."""

    name: str
    start: float
    end: float


def kind_of(step: Step) -> str:
    prompt_tokens = sum(len(chunk.tokens) for chunk in step.chunks)
    size, unit = (prompt_tokens, "prompt tokens") if prompt_tokens else (len(step.decode_rows), "decoding")
    return f"up to {1 << (size - 1).bit_length():,} {unit}"


def drive(loop: EngineLoop, workload: Workload, seed: str) -> Iterator[int]:
    """Run a workload, yielding the number of tokens from each step. A new request arrives as soon as one ends."""
    bodies, params = (each.body for each in workload.draw("", seed)), SamplingParams(temperature=0)
    requests = iter([Request(n, body["prompt"], params, body["max_tokens"], []) for n, body in enumerate(bodies)])
    loop.flush_cache()
    room = workload.concurrency
    while True:
        for request in islice(requests, room):
            loop.add(request)
        if loop.idle:
            return
        output = loop.step()
        room = sum(each.finish_reason is not None for each in output.details.values()) if output else 0
        yield sum(map(len, output.tokens.values())) if output else 0


def time_steps(loop: EngineLoop, workload: Workload) -> tuple[list[Timed], int]:
    start, wait, kinds, steps = Runner.start, Launched.wait, deque(), []
    last_end = 0.0

    def noting_start(runner: Runner, step: Step) -> Started:
        nonlocal last_end
        last_end = last_end or time.perf_counter()
        kinds.append(kind_of(step))
        return start(runner, step)

    def timed_wait(launched: Launched) -> StepResult:
        nonlocal last_end
        before, result, end = time.perf_counter(), wait(launched), time.perf_counter()
        steps.append(Timed(kinds.popleft(), end - last_end, end - before))
        last_end = end
        return result

    with patch.object(Runner, "start", noting_start), patch.object(Launched, "wait", timed_wait):
        return steps, sum(drive(loop, workload, "measured"))


def trace_steps(loop: EngineLoop, workload: Workload, numbers: set[int], on_gpu: bool) -> dict[int, list[Ran]]:
    """Rerun the workload, and profile the steps in `numbers` in isolation. On a CPU, torch ops count as kernels."""
    start, traces, counter = Runner.start, {}, count()
    device = torch.cuda if on_gpu else torch.cpu

    def tracing_start(runner: Runner, step: Step) -> Started:
        if (number := next(counter)) not in numbers:
            return start(runner, step)
        device.synchronize()
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            started = start(runner, step)
            device.synchronize()
        events = [e for e in profiler.events() if (e.device_type == DeviceType.CUDA if on_gpu else not e.cpu_parent)]
        traces[number] = [Ran(each.name, each.time_range.start, each.time_range.end) for each in events]
        return started

    with patch.object(Runner, "start", tracing_start):
        sum(drive(loop, workload, "measured"))
    return traces


def charges(trace: Iterable[Ran]) -> Counter[str]:
    """Attribute a trace's time to kernels and to idling.

    A kernel that is launched early waits for the previous one, so each is charged only from when that one ends.
    """
    ordered, charged = sorted(trace, key=lambda each: each.end), Counter()
    reached = min(each.start for each in ordered)
    for each in ordered:
        charged[IDLE] += max(each.start - reached, 0)
        charged[each.name] += each.end - max(each.start, reached)
        reached = each.end
    return charged


def kernel_rows(trace: list[Ran]) -> Iterator[list[str]]:
    charged, launches = charges(trace), Counter(each.name for each in trace)
    for name, micros in charged.most_common(LISTED_KERNELS):
        yield [name[:NAME_WIDTH], str(launches[name] or ""), f"{micros:,.0f}", f"{micros / charged.total():.1%}"]


def report(loop: EngineLoop, name: str, workload: Workload, on_gpu: bool) -> None:
    sum(drive(loop, replace(workload, output_tokens=(2, 2)), "warm-up"))
    steps, tokens = time_steps(loop, workload)
    numbers, seconds, waited = defaultdict(list), Counter(), Counter()
    for number, step in enumerate(steps):
        numbers[step.kind].append(number)
        seconds[step.kind] += step.seconds
        waited[step.kind] += step.waited
    print(f"\n{name}: {tokens:,} output tokens in {seconds.total():.3f} s")
    rows = []
    for kind, spent in seconds.most_common():
        taken = len(numbers[kind])
        milliseconds = (f"{1e3 * each / taken:.3f}" for each in (spent, spent - waited[kind]))
        rows.append([kind, f"{taken:,}", f"{spent / seconds.total():.1%}", *milliseconds])
    print(*table(rows, ["kind of step", "steps", "share", "ms each", "host's ms"]), sep="\n")

    middles = {numbers[kind][len(numbers[kind]) // 2] for kind, _ in seconds.most_common(PROFILED_KINDS)}
    for number, trace in trace_steps(loop, workload, middles, on_gpu).items():
        print(f"\n{name}, step {number}, {steps[number].kind}: {len(trace):,} launches")
        print(*table(list(kernel_rows(trace)), ["kernel", "launches", "µs", "share"]), sep="\n", flush=True)


def plan_for(words: list[str]) -> Plan:
    registry = discover()
    asked = read_invocation(words, os.environ, registry, to_serve=True)
    planning = run_planner(asked.settings, registry, to_serve=True, extras=asked.extras)
    if planning.plan is None:
        sys.exit(to_text(planning))
    if planning.plan.layout.ranks > 1:
        sys.exit("this runs one rank; checkpoint.py --one-rank-in writes one rank's shard of a model")
    return planning.plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--flags", default="", help="those of core serve, as in --flags='--page-size 64'")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()

    plan = plan_for([arguments.model, *shlex.split(arguments.flags)])
    workloads = {name: WORKLOADS[name] for name in arguments.workloads}
    for name, each in workloads.items():
        if (longest := each.shared_prefix + each.input_tokens[1] + each.output_tokens[1]) > plan.context_length:
            sys.exit(f"{name} takes a context of {longest:,} tokens, and this one holds {plan.context_length:,}")
    loop = build(plan)
    for name, each in workloads.items():
        report(loop, name, replace(each, vocabulary=min(each.vocabulary, plan.model.vocab_size)), plan.on_gpu)


if __name__ == "__main__":
    main()
