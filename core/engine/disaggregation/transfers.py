"""`Transfers`, what a prefill rank's sender and a decode rank's receiver have in common."""

import time

import torch

from core.engine.disaggregation.lanes import Lanes
from core.engine.disaggregation.regions import regions_of
from core.engine.runner.buffers import CacheBuffers
from core.layers.groups import Group
from core.messages.handoff import Fetch, HandoffEvent
from core.plan import Plan

BRIEF_WAIT_S = 0.002


class Transfers:
    """One rank's KV transfers, as the engine's loop sees them. Only the model's thread calls these methods."""

    def __init__(self, plan: Plan, buffers: CacheBuffers, group: Group, device: torch.device) -> None:
        """`group` holds the ranks that run the same requests, in the order in which they shard the heads."""
        assert plan.disaggregation is not None
        self._timeout = plan.disaggregation.timeout
        self._group = group
        self._regions = regions_of(plan, buffers)
        self._lanes = Lanes(plan.disaggregation, self._regions.values(), device)
        self._events: list[HandoffEvent] = []

    def take_events(self) -> list[HandoffEvent]:
        """Return what the frontend must be told. Call it after a step, since a `Fetch` may not precede that launch."""
        events, self._events = self._events, []
        return events

    def fetch(self, command: Fetch) -> None:
        """Start reading what a prefill worker has computed. Only a decode worker gets this command."""

    def wait_briefly(self) -> None:
        """Wait a moment, so that an engine whose requests all wait for the other worker does not spin."""
        if not self._events:
            time.sleep(BRIEF_WAIT_S)

    def stop(self) -> None:
        """Release the threads, sockets and transports. A rank's process has no need to, since it ends with them."""
        self._lanes.close()
