"""Holds `--max-queued-requests` when memory, rather than `--max-running-requests`, limits how many sequences run.

Whether a prompt fits depends on the prefix cache, which only the engine knows. So a job that might overfill the queue
is sent on trial, and its response waits until the engine has either started it or reported that it has no more room.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from core.server.client.job import Job


class Unfinished(Protocol):
    """What the limit needs to know of a sequence that has been sent to the engine."""

    job: Job
    dp_rank: int
    has_started: bool


@dataclass(slots=True)
class _Load:
    """The number of sequences on each DP rank, and the number of those that have not started."""

    open: Counter[int] = field(default_factory=Counter)
    waiting: Counter[int] = field(default_factory=Counter)

    def __add__(self, other: "_Load") -> "_Load":
        return _Load(self.open + other.open, self.waiting + other.waiting)


class QueueLimit:
    """Decides, in order of arrival, which of the jobs on trial keep their place in the queue."""

    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._full_at: dict[int, int] = {}
        """The number of running sequences on each DP rank that has no room for another."""

    def record_room(self, dp_rank: int, full_at: int | None) -> None:
        """Record a DP rank's `StepOutput.full_at`, or None if it may have gained room."""
        if full_at is None:
            self._full_at.pop(dp_rank, None)
        else:
            self._full_at[dp_rank] = full_at

    def decide(self, on_trial: Iterable[Job], sequences: Iterable[Unfinished]) -> Iterator[tuple[Job, bool]]:
        """Yield each job whose place has become certain, and whether the queue has room for it."""
        loads, ahead = {job: _Load() for job in on_trial}, _Load()
        for each in sequences:
            load = loads.get(each.job, ahead)
            load.open[each.dp_rank] += 1
            load.waiting[each.dp_rank] += not each.has_started
        for job, own in loads.items():
            total = ahead + own
            queued = sum(max(total.open[rank] - running, 0) for rank, running in self._full_at.items())
            may_queue = sum(count for rank, count in total.waiting.items() if rank not in self._full_at)
            if not own.waiting.total() or queued + may_queue <= self._max_queued:
                yield job, True
            elif queued > self._max_queued and any(own.waiting[rank] for rank in self._full_at):
                yield job, False
                continue
            ahead = total
