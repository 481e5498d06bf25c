"""Computes and prints a run's throughput and latency percentiles."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from msgspec import Struct

from core.bench.client import Run
from core.bench.replies import Reply

_PERCENTILES = (50, 90, 99)
_TITLES = {
    "first_token": "first token",
    "per_token": "each later token",
    "between_chunks": "between chunks",
    "whole_request": "whole request",
}


class Figures(Struct, frozen=True, kw_only=True):
    """The summary of a benchmark run. Token counts are the server's, and cover only successful requests."""

    model: str
    seconds: float
    succeeded: int
    failures: dict[str, int]
    """How many requests failed, by cause."""
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    per_second: dict[str, float]
    """Throughput in requests, input tokens and output tokens."""
    latency_ms: dict[str, dict[str, float]]
    """The mean, percentiles and maximum of each latency: `first_token` (TTFT), `per_token` (TPOT), `between_chunks`
    (ITL) and `whole_request` (end to end).

    A latency with no samples is omitted, such as `per_token` when every reply has one token.
    """


def summarize(run: Run) -> Figures:
    inputs, outputs = sum(each.input_tokens for each in run.replies), sum(each.output_tokens for each in run.replies)
    counts = {"requests": len(run.replies), "input_tokens": inputs, "output_tokens": outputs}
    seconds = {name: np.fromiter(values, float) for name, values in _latencies(run.replies).items()}
    return Figures(
        model=run.model,
        seconds=run.seconds,
        succeeded=len(run.replies),
        failures=dict(run.failures.most_common()),
        input_tokens=inputs,
        cached_tokens=sum(each.cached_tokens for each in run.replies),
        output_tokens=outputs,
        per_second={name: count / run.seconds for name, count in counts.items()},
        latency_ms={name: _statistics(1e3 * values) for name, values in seconds.items() if len(values)},
    )


def as_lines(figures: Figures) -> Iterator[str]:
    """Format the figures as the lines of a text report."""
    asked = figures.succeeded + sum(figures.failures.values())
    yield f"{figures.succeeded:,} of {asked:,} requests succeeded in {figures.seconds:,.2f} s"
    yield from (f"  {count:,} failed: {cause}" for cause, count in figures.failures.items())
    if not figures.succeeded:
        return
    yield f"\n{'':18}{'in all':>12}{'a second':>12}"
    for name, count in zip(
        figures.per_second, (figures.succeeded, figures.input_tokens, figures.output_tokens), strict=True
    ):
        cached = f"   ({figures.cached_tokens:,} cached)" if name == "input_tokens" and figures.cached_tokens else ""
        yield f"{name.replace('_', ' '):18}{count:12,}{figures.per_second[name]:12,.1f}{cached}"
    yield f"\n{'milliseconds':18}" + "".join(f"{column:>12}" for column in figures.latency_ms["first_token"])
    for name, spread in figures.latency_ms.items():
        yield f"{_TITLES[name]:18}" + "".join(f"{value:12,.2f}" for value in spread.values())


def _latencies(replies: list[Reply]) -> dict[str, Iterable[float]]:
    longer = [each for each in replies if each.output_tokens > 1]
    return {
        "first_token": (each.chunk_times[0] for each in replies),
        "per_token": ((each.chunk_times[-1] - each.chunk_times[0]) / (each.output_tokens - 1) for each in longer),
        "between_chunks": (after - before for each in longer for before, after in pairwise(each.chunk_times)),
        "whole_request": (each.chunk_times[-1] for each in replies),
    }


def _statistics(values: np.typing.NDArray[np.float64]) -> dict[str, float]:
    percentiles = {f"p{each}": float(np.percentile(values, each)) for each in _PERCENTILES}
    return {"mean": float(values.mean()), **percentiles, "max": float(values.max())}
