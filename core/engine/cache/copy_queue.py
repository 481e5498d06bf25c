"""Orders the copies between device and host memory against each other, and against the steps.

Copies in one direction run in order, and each starts after the steps launched before it. Beyond that, a copy waits for
one in the other direction that touches the same memory, and a step waits for a copy whose device memory it reuses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from core.engine.step import CacheGroup, HostCopy, Ints


class Copier(Protocol):
    """Runs copies in the background. Each is known by the event that marks its end."""

    def start(self, copy: HostCopy, after: Sequence[Any]) -> Any:
        """Start a copy after the launched steps and the events `after`, and return its own event."""

    def is_done(self, event: Any) -> bool: ...

    def hold_steps(self, event: Any) -> None:
        """Make the steps that are launched from now on wait for a copy. The host does not wait."""


@dataclass(eq=False, slots=True)
class _Entry:
    copy: HostCopy
    uses: dict[CacheGroup, Ints]
    """The allocation counts of the copy's device rows, as of when it was planned."""
    is_read_at_once: bool
    event: Any = None


class CopyQueue:
    """The copies that have been planned or are running. Only `is_loading` has any effect on the schedule."""

    def __init__(self, uses: Mapping[CacheGroup, Ints]) -> None:
        """`uses` has the device pools' own counts of how often each page or slot has been allocated."""
        self._uses = uses
        self._planned: list[_Entry] = []
        self._running: list[_Entry] = []
        self._awaited: _Entry | None = None

    @property
    def is_loading(self) -> bool:
        """Whether admission is waiting for a load, whose pages are in the radix tree but not yet in memory."""
        return self._awaited is not None

    def add(self, copy: HostCopy, delays_admission: bool = False) -> None:
        """Plan a copy. A load holds up the next step, unless it `delays_admission` instead, until `end_load`."""
        uses = {group: self._uses[group][rows] for group, rows in copy.device.items()}
        self._planned.append(_Entry(copy, uses, is_read_at_once=not (copy.to_host or delays_admission)))
        if delays_admission:
            self._awaited = self._planned[-1]

    def has_loaded(self, copier: Copier) -> bool:
        """Whether the load that admission is waiting for has finished on this rank."""
        return self._awaited is None or (self._awaited.event is not None and copier.is_done(self._awaited.event))

    def end_load(self) -> None:
        """Let admission go on. The load must have finished on every rank."""
        self._awaited = None

    def cancel_writes(self) -> None:
        self._planned = [each for each in self._planned if not each.copy.to_host]

    def launch(self, copier: Copier) -> None:
        """Start the planned copies. This must run between the scheduling and the launch of every step."""
        running = [each for each in self._running if not copier.is_done(each.event)]
        for entry in self._planned:
            entry.event = copier.start(entry.copy, [each.event for each in running if _cross(each.copy, entry.copy)])
            running.append(entry)
        self._planned, self._running = [], []
        for entry in running:
            if entry.is_read_at_once or self._is_reused(entry):
                copier.hold_steps(entry.event)  # Later copies follow the steps, so none needs to know of this one.
            else:
                self._running.append(entry)

    def _is_reused(self, entry: _Entry) -> bool:
        return any((self._uses[group][rows] != entry.uses[group]).any() for group, rows in entry.copy.device.items())


def _cross(first: HostCopy, second: HostCopy) -> bool:
    """Whether two copies run in opposite directions, and share a row on the device or on the host."""
    return first.to_host != second.to_host and any(
        np.isin(first.device[group], second.device[group]).any() or np.isin(first.host[group], second.host[group]).any()
        for group in first.device.keys() & second.device.keys()
    )
