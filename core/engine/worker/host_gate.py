"""Runs the host tier's copies for the engine's loop, and holds admission until every rank has loaded a prefix."""

import time

from core.engine.cache.copy_queue import Copier, CopyQueue
from core.layers.groups import Group

_BRIEF_WAIT_S = 0.0005


class HostGate:
    """The `Gate` of the host tier. A request keeps its place in the scheduler's queue while its prefix loads."""

    idle = True
    """A load needs polling only while a request waits, and then the scheduler is not idle."""
    held = 0

    def __init__(self, copies: CopyQueue, copier: Copier, cpu_group: Group) -> None:
        """`cpu_group` holds the ranks that run the same requests."""
        self._copies = copies
        self._copier = copier
        self._cpu_group = cpu_group

    def launch(self) -> None:
        """Start the copies that the scheduler has planned. No launched step may still await resampling."""
        self._copies.launch(self._copier)

    def release_ready(self) -> None:
        if self._copies.is_loading and all(self._cpu_group.unanimous([self._copies.has_loaded(self._copier)])):
            self._copies.end_load()

    def forget(self, request_id: int) -> None:
        """Do nothing: a loaded prefix belongs to the prefix cache, not to a request."""

    def wait_briefly(self) -> None:
        if not self._copies.has_loaded(self._copier):
            time.sleep(_BRIEF_WAIT_S)
