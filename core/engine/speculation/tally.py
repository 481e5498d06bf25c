import logging
import time

from core.engine.prefix_cache import Ints

logger = logging.getLogger(__name__)

_INTERVAL_S = 10


class AcceptanceLog:
    """Says now and then how many tokens a request gets from a cycle."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _INTERVAL_S
        self._cycles = self._tokens = 0

    def add(self, counts: Ints) -> None:
        self._cycles += len(counts)
        self._tokens += int(counts.sum())
        if self._cycles and (now := time.monotonic()) >= self._due:
            logger.info("Accept length %.2f, over %d verifications", self._tokens / self._cycles, self._cycles)
            self._due, self._cycles, self._tokens = now + _INTERVAL_S, 0, 0
