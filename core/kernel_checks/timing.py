"""Times kernel calls, for `core tune` and `core verify --bench`."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from core.kernel_checks.graphs import capture

_FEWEST_SAMPLES = 3


def seconds_a_call(calls: Sequence[Callable[[], object]], device: torch.device, budget: float, in_graph: bool) -> float:
    """Return the mean seconds per call in the median round, running rounds of `calls` for `budget` seconds.

    With `in_graph`, a round is replayed from a graph, which excludes the CPU's launch overhead.
    """

    def round_of_calls() -> None:
        for call in calls:
            call()

    run, samples = capture(round_of_calls, device)[1] if in_graph else round_of_calls, list[float]()
    while len(samples) <= _FEWEST_SAMPLES or sum(samples[1:]) < budget:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:]) / len(calls)
