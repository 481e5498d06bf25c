"""A rank's periodic reports to the HTTP process: its heartbeat and its load."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from core.messages import Alive, Event, Status

if TYPE_CHECKING:
    from core.engine.worker.loop import EngineLoop
    from core.engine.worker.pooling_loop import PoolingLoop

_HEARTBEAT_INTERVAL_S = 0.5
_STATUS_INTERVAL_S = 0.1


class Heartbeat:
    """Sends `Alive` when called, at most twice a second.

    Only the thread that runs the model may call it: any other would go on beating after that one has hung.
    """

    def __init__(self, send: Callable[[Event], None], replica: int) -> None:
        self._send = send
        self._alive = Alive(replica)
        self._due = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _HEARTBEAT_INTERVAL_S
            self._send(self._alive)


class StatusReport:
    """Sends the engine's `Status` when called, if it has changed: up to ten times a second, and at once when idle."""

    def __init__(self, send: Callable[[Event], None], engine: "EngineLoop | PoolingLoop", dp_rank: int) -> None:
        self._send = send
        self._engine = engine
        self._dp_rank = dp_rank
        self._due = 0.0
        self._sent: Status = engine.status(dp_rank)

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._due or self._engine.idle:
            self._due = now + _STATUS_INTERVAL_S
            if (status := self._engine.status(self._dp_rank)) != self._sent:
                self._send(status)
                self._sent = status
