"""Turns the times of steps into the throughput and latency of a workload."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from core.errors import UsageError
from core.plan import Plan
from core.planning.estimate import efficiencies as known
from core.planning.estimate.collectives import Links
from core.planning.estimate.duration import Duration
from core.planning.estimate.kernels import Call
from core.planning.estimate.steps import NOTHING, Batch, StepTimer
from core.planning.estimate.tuned import TimedOn
from core.planning.estimate.workload import Targets, Workload
from core.planning.inputs.machine.hardware import Device

_LIGHTEST_LOAD = 1e-4
_BISECTIONS = 14
_BUSIEST_PREFILL = 0.9
"""The most of its prefill capacity that a server is asked for. Beyond it, random arrivals build long queues."""
_REQUEST = Duration(launches=known.REQUEST_US * known.MICROSECOND)


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """How one server performs under one load. Each bound names what takes the most of that figure's time."""

    output_tokens_per_s: float
    """Output tokens over wall time, prefill included."""
    requests_per_s: float
    first_token_ms: float
    per_token_ms: float
    """The time between a request's tokens, with the pauses for other requests' prompts. 0 if it has only one."""
    running_requests: float
    throughput_bound: str
    first_token_bound: str
    per_token_bound: str


class Estimator:
    """Estimates one plan on requests of one length, under any load.

    Replicas, and the batches that fill a pipeline, take their steps independently: each is called a lane here. The
    DP-attention groups of a lane step together. Raises `UsageError` if the plan cannot be estimated on such requests.
    """

    def __init__(self, plan: Plan, device: Device, workload: Workload, tables: Sequence[TimedOn] = ()) -> None:
        if obstacle := next(_obstacles(plan, device, workload), None):
            raise UsageError(f"--workload: {obstacle}")
        mode, layout = plan.disaggregation and plan.disaggregation.mode, plan.layout
        if not plan.prefix_cache:
            workload = replace(workload, input=workload.prefix + workload.input, prefix=0)
        self.plan, self.device, self.timer = plan, device, StepTimer(plan, device, tables)
        self._workload = replace(workload, output=1) if mode == "prefill" else workload
        self._computed = 0 if mode == "decode" else workload.input
        self._width = plan.speculation.need.draft_tokens if plan.speculation else 1
        accept = (workload.accept or 1) if plan.speculation else 1
        self._decode_steps = (self._workload.output - 1) / accept
        self._lanes, self._groups = layout.replicas * layout.pp, layout.attention_dp
        held = _requests_held(plan, self._workload)
        self._capacity = min(held, plan.max_sequences) * layout.attention_dp * layout.replicas
        self._limit = "KV capacity" if held < plan.max_sequences else "the request limit"
        self._handoff = Duration()
        if mode == "decode":
            caches = [stage.kv for stage in plan.stages] or [plan.kv]
            prompt = workload.prefix + workload.input
            size = sum(
                prompt * each.bytes_per_token + (each.state.bytes_per_slot if each.state else 0) for each in caches
            )
            self._handoff = Links(device, layout.local_ranks).send(size, across_nodes=True)

    def burst(self, concurrency: int) -> Estimate:
        """Estimate clients that start together, and each send another request when one ends. Latencies are medians."""
        running = min(concurrency, self._capacity)
        in_lane = math.ceil(running / self._lanes)
        groups = min(in_lane, self._groups)
        prompt_tokens = math.ceil(in_lane / groups) * self._computed
        chunks = math.ceil(prompt_tokens / self.plan.chunk_size)
        # Requests whose prompts are done decode beside the later chunks.
        riding = min((in_lane - 1) / 2, self._decode_steps * in_lane / chunks) if chunks > 1 else 0
        chunk = self._step(riding, prompt_tokens / chunks, groups) if chunks else Duration()
        decoding = self._step(in_lane) * self._decode_steps
        wave = _REQUEST + self._handoff + chunk * chunks + decoding
        # The median request sees half of the other prompts before its first token. It sees the rest after it, or if its
        # reply is too short for that, before the first token of its next request.
        later = chunk * min(max(chunks - 1, 0) / 2, self._decode_steps)
        first_token = _REQUEST + self._handoff + chunk * chunks + later * -1
        queued = wave.seconds * (concurrency / running - 1)
        estimate = self._estimate(running / wave.seconds, running, wave, first_token, decoding + later)
        if running == concurrency:
            return estimate
        bound = self._limit if queued > first_token.seconds else estimate.first_token_bound
        waited = estimate.first_token_ms + 1e3 * queued
        return replace(estimate, first_token_ms=waited, first_token_bound=bound, throughput_bound=self._limit)

    def steady(self, running: float) -> Estimate | None:
        """Estimate random arrivals at the rate that keeps `running` requests in a step. All figures are means.

        Return None if the server cannot prefill that fast.
        """
        in_lane, steps, budget = running / self._lanes, max(self._decode_steps, 1), self.plan.chunk_size
        decoding = max(in_lane, 1) if self._decode_steps else 0
        plain = mixed = self._step(max(in_lane, 1))
        chunks, share, offered = math.ceil(self._computed / budget), 0.0, 0.0
        if chunks:
            # Requests arrive as fast as they end. That gives the prompt chunks in a step, and the steps that have any.
            pieces = in_lane / steps * chunks
            offered = pieces * self._computed / chunks
            share = max(-math.expm1(-pieces), offered / (budget * self._groups))
            if share > 1:
                return None
            groups = min(pieces / share, self._groups)
            mixed = self._step(decoding, offered / share / groups, groups)
        step = plain * (1 - share) + mixed * share
        busy = offered / (budget * self._groups) * mixed.seconds / step.seconds
        if busy > _BUSIEST_PREFILL:
            return None
        # A request waits for the step under way, and then for earlier prompts as in an M/D/1 queue.
        under_way = plain * ((1 - share) * plain.seconds * min(decoding, in_lane, 1)) + mixed * (share * mixed.seconds)
        own = mixed * (chunks * (1 + busy / (2 * (1 - busy))))
        first_token = _REQUEST + self._handoff + under_way * (0.5 / step.seconds) + own
        return self._estimate(running / (steps * step.seconds), running, step, first_token, step * self._decode_steps)

    def busiest(self, targets: Targets, rate: float = math.inf) -> Estimate | None:
        """Estimate the highest rate of random arrivals, up to `rate`, that meets the targets. None if there is none."""

        def within(running: float) -> Estimate | None:
            found = self.steady(running)
            return found if found and targets.allow(found.first_token_ms, found.per_token_ms) else None

        low, high = _LIGHTEST_LOAD, float(self._capacity)
        if (best := within(high)) and best.requests_per_s <= rate:
            return replace(best, throughput_bound=self._limit)
        if not (best := within(low)):
            return None
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            if (found := within(middle)) and found.requests_per_s <= rate:
                low, best = middle, found
            else:
                high = middle
        if (above := within(high)) and above.requests_per_s >= rate:
            return replace(best, requests_per_s=rate, output_tokens_per_s=rate * self._workload.output)
        return best

    def sweep(self) -> Iterator[Estimate]:
        """Estimate random arrivals at loads from one running request to as many as fit."""
        loads = [2 ** (half / 2) for half in range(math.ceil(2 * math.log2(self._capacity)))]
        return filter(None, map(self.steady, [*loads, self._capacity]))

    def _step(self, decoding: float, prompt_tokens: float = 0, prefilling_groups: float = 0) -> Duration:
        """Time a step in which a lane decodes `decoding` requests, and some groups prefill `prompt_tokens` each."""
        load, prompt = self._workload, self._workload.prefix + self._workload.input
        sequences, position = max(decoding / self._groups, min(decoding, 1)), prompt + load.output / 2
        decode = Call(sequences * self._width, sequences, position, position)
        prefill = Call(prompt_tokens, max(prompt_tokens / load.input, 1), load.prefix, prompt)
        gathered = decoding * self._width + prompt_tokens * prefilling_groups
        return self.timer.time(Batch(decode, prefill if prompt_tokens else NOTHING, gathered))

    def _estimate(self, rate: float, running: float, whole: Duration, first: Duration, reply: Duration) -> Estimate:
        output = self._workload.output
        return Estimate(
            output_tokens_per_s=rate * output,
            requests_per_s=rate,
            first_token_ms=1e3 * first.seconds,
            per_token_ms=1e3 * reply.seconds / max(output - 1, 1),
            running_requests=running,
            throughput_bound=whole.bound,
            first_token_bound=first.bound,
            per_token_bound=(reply if reply.seconds else whole).bound,
        )


def _requests_held(plan: Plan, workload: Workload) -> int:
    """Count the finished requests that one DP-attention group's KV pools hold. They share the prefix."""
    kv, own = plan.kv, workload.input + workload.output + plan.step_width - 1
    own = -(-own // kv.page_size) * kv.page_size
    held = (kv.tokens - workload.prefix) // own
    if kv.sliding:
        held = min(held, kv.sliding_tokens(kv.tokens) // min(own, kv.sliding.window + kv.page_size))
    return max(held, 1)


def _obstacles(plan: Plan, device: Device, workload: Workload) -> Iterator[str]:
    if not plan.on_gpu:
        yield "estimates are for GPUs; name one with --gpu"
    if not (device.bandwidth and device.flops):
        yield f"the peak bandwidth and TFLOP/s of the {device.name} are not known; name a profile with --gpu"
    if plan.model.pooling:
        yield "estimates are for models that generate, and this one gives embeddings or scores"
    if workload.length > plan.context_length:
        yield f"a request has {workload.length:,} tokens, but the context is {plan.context_length:,}"
    if plan.speculation and not workload.accept:
        yield "speculation depends on the text, so state an accept length, such as accept=2.5"
    if plan.speculation and workload.accept and workload.accept > (most := plan.speculation.need.depth):
        yield f"accept is {workload.accept:g}, but a step yields at most {most} tokens"
