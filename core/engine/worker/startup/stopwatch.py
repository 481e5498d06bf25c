"""Times the phases of start-up, for the log."""

import time


class Stopwatch:
    """Records how long each phase takes, and prints as a one-line summary."""

    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._laps: dict[str, float] = {}

    def lap(self, phase: str) -> None:
        """Record the time since the last lap as that of `phase`, which has just ended."""
        now = time.perf_counter()
        self._laps[phase], self._since = now - self._since, now

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in self._laps.items())
        return f"{sum(self._laps.values()):.1f} s: {phases}"
