"""Check that deterministic mode gives a request one answer in many different batches, and measure what it costs.

A default and a deterministic engine start side by side, each in its own process, and then take turns on the device.
If the answers differ, an eager engine traces two of the batches, to name the first operation that differs.
"""

import argparse
import multiprocessing
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch

from core import Engine, SamplingParams
from core.engine.runner.runner import Runner
from core.engine.step import Step
from core.engine.worker.startup import probe
from core.engine.worker.startup.build import build_context, select_device
from core.errors import ProbeError
from core.layers.attention import Attention
from core.layers.experts import Experts
from core.layers.linear import Linear
from core.layers.norm import AddNorm
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings

# Requests, prompt tokens and output tokens.
WORKLOADS = {"64 requests": (64, 1024, 512), "1 request": (1, 1024, 128), "prefill": (2, 8192, 1)}
PROMPT_TOKENS, OUTPUT_TOKENS, CHUNK, SEED = 1100, 12, 8192, 20_231
WATCHED = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, seed=SEED, top_p=0.95, logprobs=5)
CONTROL_BATCHES = 5


def others(count: int) -> SamplingParams:
    return SamplingParams(max_tokens=count, ignore_eos=True, temperature=0)


@dataclass(frozen=True)
class Trials:
    """Runs workloads and batches on an engine, with all lengths divided by `shrink`."""

    engine: Engine
    shrink: int

    def prompt(self, rng: random.Random, length: int) -> list[int]:
        return rng.choices(range(self.engine.plan.model.vocab_size), k=max(length // self.shrink, 1))

    def speed(self, name: str) -> float:
        """Return a workload's output tokens a second or, if it is all prefill, its prompt tokens."""
        (requests, length, outputs), rng = WORKLOADS[name], random.Random(name)
        prompts, outputs = [self.prompt(rng, length) for _ in range(requests)], max(outputs // self.shrink, 1)
        self.engine.generate([self.prompt(rng, length)], others(2))
        start = time.perf_counter()
        self.engine.generate(prompts, others(outputs))
        return requests * (outputs if outputs > 1 else len(prompts[0])) / (time.perf_counter() - start)

    def answer(self, batch: int) -> tuple[str, int]:
        """Run the watched request in batch number `batch`, and return its tokens and logprobs, and its prefix hit.

        In batch 0 it is alone. Of the others, every third has a prefix hit, and every fifth cuts its prompt in two.
        """
        rng, watched = random.Random(batch), self.prompt(random.Random("watched"), PROMPT_TOKENS)
        self.engine.flush_cache()
        if batch % 3 == 2:
            self.engine.generate([watched[: rng.randrange(1, len(watched))]], others(1))
        prompts = [self.prompt(rng, rng.randrange(1, 100)) for _ in range(batch and round(63 ** rng.random()))]
        place = rng.randint(0, len(prompts))
        if batch % 5 == 4:
            prompts[0], place = self.prompt(rng, CHUNK - rng.randrange(1, PROMPT_TOKENS)), 1
        params = [others(rng.randint(1, 2 * OUTPUT_TOKENS)) for _ in prompts]
        prompts.insert(place, watched)
        params.insert(place, WATCHED)
        output = self.engine.generate(prompts, params)[place]
        return repr(output.logprobs), output.cached_tokens

    def decode_matches_prefill(self) -> bool:
        """Whether the logprobs of generated tokens equal those of the same tokens in a prompt."""
        watched = self.prompt(random.Random("watched"), PROMPT_TOKENS)
        (decoded,) = self.engine.generate([watched], WATCHED)
        self.engine.flush_cache()
        scoring = SamplingParams(max_tokens=1, logprobs=WATCHED.logprobs, prompt_logprobs_from=len(watched))
        return self.engine.generate([watched + decoded.token_ids], scoring)[0].prompt_logprobs == decoded.logprobs


class Tracer:
    """Records a checksum of what goes into and comes out of each layer, for each position of the watched request."""

    def __init__(self) -> None:
        self.checksums: dict[tuple[int, int], tuple[str, int]] = {}
        """The operation's name and the checksum, by position and by the operation's number in the step."""
        self._request_index = -1
        self._positions: dict[int, int] = {}
        """The watched request's rows of the current step, each with its position."""
        self._tokens = self._operations = self._layer = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        start = Runner.start
        with ExitStack() as stack:
            stack.enter_context(patch.object(Runner, "start", lambda own, step: start(own, self._begin(step))))
            for layer in (AddNorm, Linear, Attention, Experts):
                stack.enter_context(patch.object(layer, "__call__", self._traced(layer.__call__)))
            yield

    def _begin(self, step: Step) -> Step:
        for each in step.admissions:
            if each.seed == SEED or each.request_index == self._request_index:
                self._request_index = each.request_index if each.seed == SEED else -1
        tokens = list(zip(step.decode_rows.tolist(), (step.decode_lengths - 1).tolist(), strict=True))
        tokens += [(each.request_index, each.start + n) for each in step.chunks for n in range(len(each.tokens))]
        self._positions = {row: at for row, (index, at) in enumerate(tokens) if index == self._request_index}
        self._tokens, self._operations, self._layer = len(tokens), 0, 0
        return step

    def _traced(self, call: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def traced(layer: Any, x: torch.Tensor, *rest: Any) -> torch.Tensor:
            out, name = call(layer, x, *rest), type(layer).__name__
            name += f" {x.shape[1]} -> {out.shape[1]}" * isinstance(layer, Linear)
            self._layer += isinstance(layer, Attention)
            # An attention layer has by now applied its norm and RoPE to `x`.
            self._record(f"the input of {name}" if name != "Attention" else "the QK norm and RoPE", x)
            self._record(name, out)
            return out

        return traced

    def _record(self, name: str, x: torch.Tensor) -> None:
        self._operations += 1
        if self._positions and len(x) == self._tokens:  # The head may get only some of the tokens.
            bits = x[list(self._positions)].view(torch.int16).long()
            sums = (bits * torch.arange(1, 2 * bits.shape[1], 2, device=x.device)).sum(dim=1).tolist()
            where = f"{name}, after {self._layer} attention layers, in a step of {self._tokens} tokens"
            for position, checksum in zip(self._positions.values(), sums, strict=True):
                self.checksums[position, self._operations] = where, checksum


def first_difference(trials: Trials, batch: int) -> str:
    """Trace the watched request alone and in a batch, on an engine without graphs, and say where they part."""
    alone, batched, answers = Tracer(), Tracer(), set()
    for tracer, number in ((alone, 0), (batched, batch)):
        with tracer.installed():
            answers.add(trials.answer(number)[0])
    for key in sorted(alone.checksums.keys() & batched.checksums.keys()):
        (first, expected), (second, actual) = alone.checksums[key], batched.checksums[key]
        if expected != actual:
            return f"position {key[0]}: {second} (alone: {first.rpartition(', ')[2]})"
    return "the head, the sampler or the logprobs" if len(answers) > 1 else "none without CUDA graphs"


@contextmanager
def without_invariance_probes() -> Iterator[None]:
    """Let an engine start though a kernel is not invariant, without recording that as a pass."""
    with ExitStack() as stack:
        for kind in ("matrix", "attention", "recurrent"):
            stack.enter_context(patch.object(probe, f"check_{kind}_invariance"))
        stack.enter_context(patch.object(probe.ProbeCache, "record_pass"))
        yield


def report_answers(trials: Trials, flags: dict[str, Any], batches: int) -> bool:
    """Print how many answers the watched request gets, and why if there are several. Returns whether it is one."""
    answers, hits = zip(*map(trials.answer, range(batches)), strict=True)
    agrees = trials.decode_matches_prefill()
    mode = "deterministic" if trials.engine.plan.deterministic else "default"
    print(f"{mode}: {len(set(answers))} different answers in {batches} batches, {sum(map(bool, hits))} with a hit;")
    print(f"  decode's logprobs {'equal' if agrees else 'differ from'} prefill's", flush=True)
    if trials.engine.plan.deterministic and (odd := [n for n, each in enumerate(answers) if each != answers[0]]):
        with without_invariance_probes():
            eager = Trials(Engine(**flags, disable_cuda_graph=True), trials.shrink)
        print(f"  batches {odd} differ. First operation to differ: {first_difference(eager, odd[0])}", flush=True)
    return agrees and len(set(answers)) == 1


def serve(flags: dict[str, Any], shrink: int, batches: int, pipe: Connection) -> None:
    """An engine's process. It does each part of its work when the pipe says so, and replies None if the part fails."""
    trials: list[Trials] = []

    def start() -> bool:
        try:
            trials.append(Trials(Engine(**flags), shrink))
        except ProbeError as error:
            print(f"{error}\nstarting without the probes of batch invariance", flush=True)
            with without_invariance_probes():
                trials.append(Trials(Engine(**flags), shrink))
            return False
        return True

    def speeds() -> dict[str, float]:
        return {name: trials[0].speed(name) for name in WORKLOADS}

    for part in (start, speeds, lambda: report_answers(trials[0], flags, batches)):
        pipe.recv()
        try:
            pipe.send(part())
        except Exception:
            traceback.print_exc()
            pipe.send(None)


def probe_ahead(plan: Plan, index: int) -> None:
    """Probe one kernel, so that the engine finds it compiled. The engine reports any failure."""
    with suppress(Exception), torch.inference_mode():
        context = build_context(plan, select_device(plan, 0))
        probe.Prober(plan, context.device, lambda failure: None).probed_kernel(plan.bindings[index], context)


def plan_of(flags: dict[str, Any]) -> Plan:
    planning = run_planner(make_settings(flags, {}), discover(), to_serve=True)
    return planning.plan or sys.exit(to_text(planning))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--shrink", type=int, default=1, help="divide every length by this, for a small model")
    arguments = parser.parse_args()
    began, spawn, shrink = time.perf_counter(), multiprocessing.get_context("spawn"), arguments.shrink
    default = {"model_path": arguments.model, "skip_tokenizer_init": True, "max_running_requests": 64}
    default |= {"chunked_prefill_size": CHUNK // shrink, "max_total_tokens": 131_072 // shrink}
    engines = (default, CONTROL_BATCHES), (default | {"enable_deterministic_inference": True}, arguments.batches)

    pipes, plans = [], []
    for flags, batches in engines:
        plans.append(plan_of(flags))
        ours, theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(flags, shrink, batches, theirs), daemon=True).start()
        theirs.close()  # So that the death of that process ends our wait.
        pipes.append(ours)
    jobs = [(plan, index) for plan in plans if plan.on_gpu for index in range(len(plan.bindings))]
    probers = [spawn.Process(target=probe_ahead, args=job) for job in jobs]
    for each in probers:
        each.start()
    for each in probers:
        each.join()

    def ask(pipe: Connection) -> Any:
        pipe.send(None)
        return pipe.recv()

    for pipe in pipes:
        pipe.send(None)
    passed = [pipe.recv() for pipe in pipes][1]
    print(f"the engines were ready after {time.perf_counter() - began:.0f} s", flush=True)
    usual, invariant = (ask(pipe) or {} for pipe in pipes)
    for name in invariant:
        kept = f", {invariant[name] / usual[name]:.3f} of the default's {usual[name]:,.0f}" if usual else ""
        print(f"{name}: {invariant[name]:,.0f} tokens/s{kept}", flush=True)
    is_one = [ask(pipe) for pipe in pipes][1]
    print(f"{time.perf_counter() - began:.0f} s in all")
    sys.exit(not (passed and is_one))


if __name__ == "__main__":
    main()
