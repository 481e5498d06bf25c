"""Logs a fault that can recur with every request, without flooding the log."""

import logging
import time

_INTERVAL_S = 10


class OccasionalLog:
    """Logs one kind of fault at most every ten seconds, and says how many it has left out in between."""

    def __init__(self, logger: logging.Logger, level: int) -> None:
        self._logger = logger
        self._level = level
        self._due = 0.0
        self._left_out = 0

    def __call__(self, message: str) -> None:
        if (now := time.monotonic()) < self._due:
            self._left_out += 1
            return
        more = f" ({self._left_out:,} more since the last such line)" if self._left_out else ""
        self._logger.log(self._level, "%s%s", message, more)
        self._due, self._left_out = now + _INTERVAL_S, 0
