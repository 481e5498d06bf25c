"""Chooses how many tokens each speculative step verifies, so that speculation is used only while it pays.

A draft length is worth the tokens that it yields divided by the time that its step takes, and both are measured while
serving. The best length runs. Each other one is tried again from time to time, since the load and the text change.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from core.engine.step import Ints, VerifyCost
from core.layers.groups import Group

_PERIOD = 8
"""The number of steps after which the ranks pool their measurements."""
_DECAY = 0.85
"""The share of its weight that a measurement keeps in each period."""
_TRIAL_SHARE = 0.01
"""The share of the time that the trials of one losing length may waste."""
_LONGEST_WAIT = 512
"""The most steps between two trials of a length, so that one bad measurement cannot rule it out for long."""
_FIRST_RUNS = 2
"""How often each length runs when a batch size is first met. The first run is not timed: it loads the graph."""


class _Averages:
    """An array of moving averages. Samples are integers, so that their sum over ranks is the same on every rank."""

    def __init__(self, *shape: int) -> None:
        self.means = np.zeros(shape)
        """The averages, or 0 where there has been no sample."""
        self.pending = np.zeros((2, *shape), np.int64)
        """The sum and the number of this rank's samples that are not yet in `means`."""
        self._weights = np.zeros(shape)

    def merge(self, pooled: NDArray[Any]) -> None:
        """End a period, given the sum of all ranks' `pending`."""
        sums, counts = pooled.reshape(self.pending.shape)
        old = self._weights * _DECAY
        self._weights = old + counts
        np.divide(self.means * old + sums, self._weights, out=self.means, where=counts > 0)
        self.pending.fill(0)


class DraftLengthChooser:
    """Picks each speculative step's number of verified tokens. Its choices depend only on what all ranks share."""

    def __init__(self, limits: Mapping[int, int], graph_sizes: Sequence[int], is_chain: bool, group: Group) -> None:
        """`limits` is `Plan.verify_limits`, and `group` has the ranks that must run the same passes."""
        self._lengths, self._limits = list(limits), list(limits.values())
        self._is_chain = is_chain
        self._group = group
        ladder = {2**power * halves // 2 for power in range(max(self._limits).bit_length() + 1) for halves in (2, 3)}
        self._batch_sizes = [*graph_sizes, *sorted(size for size in ladder if size > max(graph_sizes, default=0))]
        """The sizes to which batches are rounded up. Steps of one size and one length take about the same time."""
        shape = len(self._batch_sizes), len(limits)
        self._times = _Averages(*shape)
        self._yields = _Averages(len(limits))
        """The tokens that a request gains in a step of each length."""
        self._runs = np.zeros(shape, np.int64)
        self._waits = np.zeros(shape, np.int64)
        """For each batch size and length, how many steps of that size have run since the length last did."""
        self._loaded: set[tuple[int, int]] = set()
        self._steps = 0

    def choose(self, batch_size: int) -> int:
        """Return how many tokens of each request the next step verifies. Every rank of the group must call this."""
        self._steps += 1
        if self._steps % _PERIOD == 0:
            self._pool()
        size = bisect_left(self._batch_sizes, batch_size)
        times, yields = self._times.means[size].tolist(), self._yields.means.tolist()
        allowed = [index for index, limit in enumerate(self._limits) if batch_size <= limit]
        rates = {index: yields[index] / times[index] for index in allowed if times[index]}
        best = max(rates, key=rates.__getitem__, default=allowed[0])

        def is_due(index: int) -> bool:
            if self._runs[size, index] < _FIRST_RUNS:
                return True
            # A trial wastes as much time as this many steps of the best length take.
            waste = (times[index] - yields[index] / rates[best]) / times[best] if index in rates else 0
            return bool(self._waits[size, index] >= min(max(waste / _TRIAL_SHARE, 2 * _PERIOD), _LONGEST_WAIT))

        chosen = next(filter(is_due, allowed), best)
        self._runs[size, chosen] += 1
        self._waits[size] += 1
        self._waits[size, chosen] = 0
        return self._lengths[chosen]

    def observe(self, cost: VerifyCost, counts: Ints) -> None:
        """Record a finished step. `counts` is `StepResult.counts`."""
        size, ran = bisect_left(self._batch_sizes, cost.batch_size), self._lengths.index(cost.tokens)
        if (size, ran) in self._loaded:
            self._times.pending[:, size, ran] += cost.nanoseconds, 1
        self._loaded.add((size, ran))
        # A chain also shows what each of its beginnings would have yielded.
        for index in range(ran, len(self._lengths) if self._is_chain else ran + 1):
            gained = np.minimum(counts[: cost.requests], self._lengths[index])
            self._yields.pending[:, index] += gained.sum(), cost.requests

    def _pool(self) -> None:
        own = np.concatenate([self._times.pending.ravel(), self._yields.pending.ravel()])
        pooled = self._group.all_gather(torch.from_numpy(own)[None]).numpy().sum(axis=0)
        times, yields = np.split(pooled, [self._times.pending.size])
        self._times.merge(times)
        self._yields.merge(yields)
