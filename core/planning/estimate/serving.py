"""Turns the times of steps into the throughput and latency of a workload."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from core.errors import UsageError
from core.plan import Plan
from core.planning.estimate import efficiencies as known
from core.planning.estimate.collectives import Links
from core.planning.estimate.drafts import DraftLength, draft_lengths
from core.planning.estimate.duration import Duration
from core.planning.estimate.kernels import Call
from core.planning.estimate.queueing import Traffic
from core.planning.estimate.steps import NOTHING, Batch, StepTimer
from core.planning.estimate.tuned import TimedOn
from core.planning.estimate.workload import Targets, Workload
from core.planning.inputs.machine.hardware import Device

REQUEST_LIMIT = "the request limit"

_LIGHTEST_LOAD = 1e-4
_BISECTIONS = 14
_BUSIEST = 0.9
"""The most of its capacity that a server is asked for. Beyond it, random arrivals build long queues."""
_REQUEST = Duration(http=known.REQUEST_US * known.MICROSECOND)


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


@dataclass(frozen=True, slots=True)
class _Pace:
    """How a batch decodes: the length of its drafts, the time of a step, and the number of steps in a reply."""

    length: DraftLength
    step: Duration
    steps: float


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
        self._lengths = draft_lengths(plan, workload.accept or 1)
        self._lanes, self._groups = layout.replicas * layout.pp, layout.attention_dp
        held = _requests_held(plan, self._workload)
        self._capacity = min(held, plan.max_sequences) * layout.attention_dp * layout.replicas
        self._limit = "KV capacity" if held < plan.max_sequences else REQUEST_LIMIT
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
        pace = self._pace(math.ceil(running / self._lanes))
        # The median request sees half of the other prompts before its first token. It sees the rest after it, or if its
        # reply is too short for that, before the first token of its next request.
        prefill, later = self._prefill_of_burst(running, pace)
        first_token, reply = _REQUEST + prefill - later, pace.step * pace.steps + later
        # The HTTP process takes requests in turn, and no client's round can be shorter than a turn of all.
        taken_in = _REQUEST * ((running + 1) / 2) + self._prefill_of_burst(1, pace)[0]
        first_token = self._handoff + _longer(first_token, taken_in)
        first_token += Duration(http=max(running * _REQUEST.seconds - first_token.seconds - reply.seconds, 0))
        wave = first_token + reply
        estimate = self._estimate(running / wave.seconds, running, wave, first_token, reply)
        if running == concurrency:
            return estimate
        queued = wave.seconds * (concurrency / running - 1)
        bound = self._limit if queued > first_token.seconds else estimate.first_token_bound
        waited = estimate.first_token_ms + 1e3 * queued
        return replace(estimate, first_token_ms=waited, first_token_bound=bound, throughput_bound=self._limit)

    def steady(self, running: float) -> Estimate | None:
        """Estimate random arrivals at the rate that keeps `running` requests in a step. All figures are means.

        Return None if the server cannot prefill that fast.
        """
        in_lane = running / self._lanes
        pace = self._pace(max(in_lane, 1))
        first_token = _REQUEST + self._handoff
        if not self._computed:
            reply = pace.step * pace.steps
            rate = running / (max(pace.steps, 1) * pace.step.seconds)
            first_token += pace.step * (0.5 * min(in_lane, pace.steps, 1))
            return self._estimate(rate, running, pace.step, first_token, reply)
        traffic = self._traffic(in_lane, pace)
        if not traffic or max(traffic.chunks_used, traffic.time_used) > _BUSIEST:
            return None
        chunks, stages = math.ceil(traffic.prompt_chunks), self.plan.layout.pp
        # A pipeline's lanes share their prompts, whose chunks follow each other through the stages.
        own, filling = traffic.mixed * (chunks / stages), traffic.mixed * ((stages - 1) / stages)
        prefilled = own + traffic.wait_for_chunks(own)
        if self._groups == 1:  # The prompts of several groups run side by side, and do not add up.
            in_turn = traffic.plain * chunks + traffic.per_prompt + traffic.wait_for_time()
            prefilled = _longer(prefilled, in_turn * (1 / stages))
        reply = traffic.step * pace.steps + traffic.backlog_after(prefilled)
        if reply.seconds > traffic.mixed.seconds * pace.steps:  # No step has more than whole chunks.
            whole = self._step(max(in_lane, 1), pace.length, self.plan.chunk_size, self._groups) * pace.steps
            reply = whole if whole.seconds < reply.seconds else reply
        rate = self._lanes * traffic.arrivals / traffic.step.seconds
        running = max(running, rate * reply.seconds)
        return self._estimate(rate, running, traffic.step, first_token + prefilled + filling, reply)

    def busiest(self, targets: Targets, rate: float = math.inf) -> Estimate | None:
        """Estimate the highest rate of random arrivals, up to `rate`, that meets the targets. None if there is none."""

        def within(running: float) -> Estimate | None:
            found = self.steady(running)
            fits = found and found.running_requests <= self._capacity
            return found if found and fits and targets.allow(found.first_token_ms, found.per_token_ms) else None

        most, bound = self._ceiling
        low, high, wanted = _LIGHTEST_LOAD, float(self._capacity), min(rate, most)
        if not (best := within(low)):
            return None
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            if (found := within(middle)) and found.requests_per_s <= wanted:
                low, best = middle, found
            else:
                high = middle
        if (above := self.steady(high)) and above.running_requests > self._capacity:
            return replace(best, throughput_bound=self._limit)
        if above and above.requests_per_s >= wanted and targets.allow(above.first_token_ms, above.per_token_ms):
            best = replace(best, requests_per_s=wanted, output_tokens_per_s=wanted * self._workload.output)
            return replace(best, throughput_bound=bound) if most < rate else best
        return best

    def sweep(self) -> Iterator[Estimate]:
        """Estimate random arrivals at loads from one running request to as many as fit."""
        loads = [2 ** (half / 2) for half in range(math.ceil(2 * math.log2(self._capacity)))]
        found = filter(None, map(self.steady, [*loads, self._capacity]))
        return (each for each in found if each.requests_per_s <= self._ceiling[0])

    @cached_property
    def _ceiling(self) -> tuple[float, str]:
        """The most requests a second that need not queue for the HTTP process or for room to run, and which it is."""
        full = self.steady(self._capacity)
        limits = [(1 / _REQUEST.seconds, _REQUEST.bound), (full.requests_per_s if full else math.inf, self._limit)]
        rate, bound = min(limits)
        return _BUSIEST * rate, bound

    def _traffic(self, in_lane: float, pace: _Pace) -> Traffic | None:
        """Return the mean step of a lane that decodes this many requests, or None if their prompts would not fit."""
        arrivals, prompt_chunks = in_lane / max(pace.steps, 1), self._computed / self.plan.chunk_size
        pieces = arrivals * math.ceil(prompt_chunks)
        share = max(-math.expm1(-pieces), arrivals * prompt_chunks / self._groups)
        if share > 1:
            return None
        groups, decoding = min(pieces / share, self._groups), in_lane if pace.steps else 0
        # A request that is alone prefills with no other beside it.
        beside = decoding if decoding >= 1 else 0
        mixed = self._step(beside, pace.length, arrivals * self._computed / share / groups, groups)
        return Traffic(pace.step, mixed, share, arrivals, prompt_chunks, self._groups, min(decoding, 1))

    def _pace(self, decoding: float) -> _Pace:
        """Return the fastest way for a lane to decode this many requests, which is what adaptive speculation finds."""
        fitting = (each for each in self._lengths if decoding / self._groups <= each.most_requests)
        paces = [_Pace(it, self._step(decoding, it), (self._workload.output - 1) / it.gained) for it in fitting]
        return min(paces, key=lambda each: each.step.seconds / each.length.gained)

    def _prefill_of_burst(self, running: int, pace: _Pace) -> tuple[Duration, Duration]:
        """Return the time until a burst's prompts are done, and how much of it falls in the median request's reply."""
        if not self._computed:
            return Duration(), Duration()
        layout, whole_prompts = self.plan.layout, math.ceil(self.plan.saturating_tokens / self._computed)
        budget = min(whole_prompts * self._computed, self.plan.chunk_size)
        in_replica = math.ceil(running / layout.replicas)
        groups = min(in_replica, self._groups)
        prompts = math.ceil(in_replica / groups)
        whole, rest = divmod(prompts * self._computed, budget)
        steps = whole + bool(rest)
        # Requests whose prompts are done decode beside the later chunks.
        riding = min((in_replica - 1) / 2 / layout.pp, pace.steps * in_replica / steps) if steps > 1 else 0
        first, last = (self._step(riding, pace.length, each, groups) for each in (budget if whole else rest, rest))

        def until(step: int) -> Duration:
            """Chunks follow each other through a pipeline's stages."""
            return (first * (min(step, whole) + layout.pp - 1) + last * (step > whole)) * (1 / layout.pp)

        low, high = (math.ceil(each * self._computed / budget) for each in ((prompts + 1) // 2, prompts // 2 + 1))
        later, later_steps = until(steps) - (until(low) + until(high)) * 0.5, steps - (low + high) / 2
        in_reply = min(pace.steps * layout.pp / later_steps, 1) if later_steps else 0
        return until(steps), later * in_reply

    def _step(
        self, decoding: float, length: DraftLength, prompt_tokens: float = 0, prefilling_groups: float = 0
    ) -> Duration:
        """Time a step in which a lane decodes `decoding` requests, and some groups prefill `prompt_tokens` each."""
        load, prompt = self._workload, self._workload.prefix + self._workload.input
        sequences, position = max(decoding / self._groups, min(decoding, 1)), prompt + load.output / 2
        decode = Call(sequences * length.verified, sequences, position, position, load.prefix)
        prefill = Call(prompt_tokens, max(prompt_tokens / load.input, 1), load.prefix, prompt)
        decoding_groups = decoding / sequences if decoding else 0
        return self.timer.time(Batch(decode, prefill if prompt_tokens else NOTHING, decoding_groups, prefilling_groups))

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


def _longer(first: Duration, second: Duration) -> Duration:
    return max(first, second, key=lambda each: each.seconds)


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
