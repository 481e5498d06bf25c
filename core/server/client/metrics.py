"""Server metrics, for Prometheus and the periodic log line. Updates are per step or per request, never per token."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from core.messages import Status
from core.text.generation import Output

logger = logging.getLogger(__name__)

Outcome = Literal["done", "abort", "error", "refused"]
Labels = dict[str, str]

REPORT_INTERVAL_S = 10
_BOUNDS_S = [float(f"{digit}e{power}") for power in range(-4, 4) for digit in (1, 1.5, 2, 3, 5, 7)]


class Durations:
    """A latency histogram. Unlike prometheus_client's, it can record all the tokens of a step in one call."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS_S) + 1)
        self.sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS_S, seconds)] += count
        self.sum += seconds * count

    @property
    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, _BOUNDS_S), "+Inf"], accumulate(self._counts), strict=True))


@dataclass(slots=True)
class _Served:
    """Request totals and latencies. Streaming and non-streaming requests each have their own."""

    done: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token: Durations = field(default_factory=Durations)
    end_to_end: Durations = field(default_factory=Durations)


class Metrics:
    """Collects request statistics and the engine's status reports, and exports them as Prometheus metrics."""

    def __init__(self) -> None:
        self.statuses: dict[int, Status] = {}
        """The latest status of each DP rank that has had a request."""
        self.refused = 0
        self.inter_token = Durations()
        self._queue_time = Durations()
        self._served = {False: _Served(), True: _Served()}
        self._cached_tokens = 0
        self._outcomes: Counter[Outcome] = Counter()
        self._reported, self._reported_at = self.total, time.monotonic()
        self._throughput = self._hit_rate = self._accept_length = 0.0
        """Rates between the last two reports. A ratio keeps its previous value over an interval with no samples."""

    @property
    def total(self) -> Status:
        """The sum of the latest statuses of all DP ranks."""
        statuses = self.statuses.values()
        return Status(**{name: sum(getattr(each, name) for each in statuses) for name in Status.__struct_fields__})

    def record_first_token(self, streaming: bool, seconds: float, queued_s: float) -> None:
        """Record a sequence's time to first token (`seconds`) and its time in the engine's queue (`queued_s`)."""
        self._served[streaming].first_token.add(seconds)
        self._queue_time.add(queued_s)

    def record_end(self, streaming: bool, seconds: float, outcome: Outcome, totals: Output) -> None:
        """Record a sequence's outcome, end-to-end latency and token counts."""
        served = self._served[streaming]
        self._outcomes[outcome] += 1
        if outcome == "done":
            served.done += 1
            served.end_to_end.add(seconds)
        if outcome == "done" or totals.completion_tokens:  # Otherwise its prompt may never have been prefilled.
            served.prompt_tokens += totals.prompt_tokens
            served.generated_tokens += totals.completion_tokens
            self._cached_tokens += totals.cached_tokens

    def report(self, kv_tokens: int, speculating: bool) -> None:
        """Recompute the throughput, cache hit rate and accept length, and log them unless the server has been idle."""
        before, now, seconds = self._reported, self.total, time.monotonic() - self._reported_at
        self._reported, self._reported_at = now, self._reported_at + seconds
        self._throughput = (now.generated_tokens - before.generated_tokens) / seconds
        if prompt_tokens := now.prompt_tokens - before.prompt_tokens:
            self._hit_rate = (now.cached_tokens - before.cached_tokens) / prompt_tokens
        if decodes := now.decodes - before.decodes:
            self._accept_length = (now.decoded_tokens - before.decoded_tokens) / decodes
        if now != before or now.running or now.queued:
            line = f"{self._throughput:,.1f} tokens/s out, {prompt_tokens / seconds:,.1f} in; {now.running} running, "
            line += f"{now.queued} queued; KV {now.used_tokens / kv_tokens:.1%} used; cache hits {self._hit_rate:.1%}"
            logger.info(line + (f"; accept length {self._accept_length:.2f}" if speculating else ""))

    def families(
        self,
        model_name: str,
        kv_tokens: int,
        drafts_per_step: int,
        state_slots: int = 0,
        host_tokens: int = 0,
        engine_type: str = "unified",
    ) -> Iterator[Metric]:
        """Yield every Prometheus metric family. Some appear only if there are `state_slots`, or `host_tokens`.

        Metrics that start with `sglang:` have SGLang's names and labels, so that its dashboards work.
        """
        server = {"model_name": model_name, "engine_type": engine_type}
        engine = server | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
        yield from self._of_engine(engine, kv_tokens, drafts_per_step)
        if state_slots:
            yield from self._of_state(engine, state_slots)
        hits = {"device": self._cached_tokens}
        if host_tokens:
            yield from self._of_host_tier(engine, host_tokens)
            total = self.total  # Only the engine knows where a hit came from.
            hits = {"device": total.cached_tokens - total.host_cached_tokens, "host": total.host_cached_tokens}
        yield from self._of_requests(server, hits)

    def _of_engine(self, labels: Labels, kv_tokens: int, drafts_per_step: int) -> Iterator[Metric]:
        total, accept_length = self.total, self._accept_length if drafts_per_step else 0
        accept_rate = accept_length and (accept_length - 1) / drafts_per_step
        for name, meaning, value in [
            ("num_running_reqs", "Sequences that are running", total.running),
            ("num_queue_reqs", "Sequences that are waiting", total.queued),
            ("num_used_tokens", "KV tokens that running sequences hold", total.used_tokens),
            ("max_total_num_tokens", "KV tokens in all pools", kv_tokens),
            ("token_usage", "The fraction of the KV pools in use", total.used_tokens / kv_tokens),
            ("gen_throughput", "Generated tokens per second", self._throughput),
            ("cache_hit_rate", "The fraction of prompt tokens found in the prefix cache", self._hit_rate),
            ("spec_accept_length", "Mean tokens produced per speculative step", accept_length),
            ("spec_accept_rate", "The fraction of draft tokens accepted", accept_rate),
        ]:
            yield _gauge(name, meaning, labels, value)
        yield _counter("sglang:num_retracted_requests", "Preemptions", [(labels, total.preemptions)])
        yield _histogram("queue_time", "From arrival at the engine to admission", [(labels, self._queue_time)])

    def _of_state(self, labels: Labels, slots: int) -> Iterator[Metric]:
        used, snapshots = self.total.used_state_slots, self.total.snapshots
        for name, meaning, value in [
            ("mamba_used_tokens", "Slots of recurrent state that running sequences hold", used),
            ("mamba_evictable_tokens", "Slots of recurrent state that hold the prefix cache's snapshots", snapshots),
            ("mamba_available_tokens", "Slots of recurrent state that are free", slots - used - snapshots),
            ("mamba_usage", "The fraction of the slots that running sequences hold", used / slots),
        ]:
            yield _gauge(name, meaning, labels, value)

    def _of_host_tier(self, labels: Labels, tokens: int) -> Iterator[Metric]:
        total = self.total
        yield _gauge("hicache_host_used_tokens", "Tokens in the host tier", labels, total.host_used_tokens)
        yield _gauge("hicache_host_total_tokens", "Tokens that the host tier can hold", labels, tokens)
        yield _counter("core:host_written_tokens", "Tokens copied to the host", [(labels, total.host_written_tokens)])
        yield _counter("sglang:load_back_tokens", "Tokens loaded back", [(labels, total.host_loaded_tokens)])

    def _of_requests(self, labels: Labels, hits: dict[str, int]) -> Iterator[Metric]:
        kinds = [(labels | {"is_streaming": str(key).lower()}, each) for key, each in self._served.items()]
        for name, meaning, series in [
            (
                "sglang:prompt_tokens",
                "Prompt tokens, cached or not",
                [(own, each.prompt_tokens) for own, each in kinds],
            ),
            ("sglang:generation_tokens", "Generated tokens", [(own, each.generated_tokens) for own, each in kinds]),
            ("sglang:cached_tokens", "Prefix cache hits", [(labels | {"cache_source": k}, n) for k, n in hits.items()]),
            ("sglang:num_requests", "Sequences that ran to their end", [(own, each.done) for own, each in kinds]),
            ("sglang:num_aborted_requests", "Sequences aborted or abandoned", [(labels, self._outcomes["abort"])]),
            ("core:num_failed_requests", "Sequences that ended with an error", [(labels, self._outcomes["error"])]),
            ("core:num_refused_requests", "HTTP requests rejected by a full queue", [(labels, self.refused)]),
        ]:
            yield _counter(name, meaning, series)
        yield _histogram(
            "time_to_first_token", "From arrival to the first token", [(own, each.first_token) for own, each in kinds]
        )
        yield _histogram(
            "e2e_request_latency", "From arrival to the last token", [(own, each.end_to_end) for own, each in kinds]
        )
        yield _histogram("inter_token_latency", "From one token to the next", [(labels, self.inter_token)])


def _gauge(name: str, meaning: str, labels: Labels, value: float) -> Metric:
    family = GaugeMetricFamily(f"sglang:{name}", meaning, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _counter(name: str, meaning: str, series: Sequence[tuple[Labels, int]]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=list(series[0][0]))
    for labels, count in series:
        family.add_metric(list(labels.values()), count)
    return family


def _histogram(name: str, meaning: str, series: Sequence[tuple[Labels, Durations]]) -> Metric:
    family = HistogramMetricFamily(f"sglang:{name}_seconds", meaning, labels=list(series[0][0]))
    for labels, durations in series:
        family.add_metric(list(labels.values()), durations.buckets, durations.sum)
    return family


@dataclass(frozen=True, slots=True)
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(families: Iterable[Metric]) -> bytes:
    """Render metric families in Prometheus's text format."""
    return generate_latest(_Collected(families))
