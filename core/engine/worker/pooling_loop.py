"""The main loop of an embedding model or a cross-encoder, which takes the place of `EngineLoop`."""

from collections import deque
from typing import TYPE_CHECKING

from core.engine.scheduler.packing import PackingScheduler
from core.errors import RequestError
from core.messages import Flush, Flushed, Request, Status, StepOutput
from core.messages.control import Operation, Result
from core.plan import Plan

if TYPE_CHECKING:  # A rank's process imports this module before torch.
    from core.engine.runner.pooling import PendingVectors, PoolingRunner
    from core.layers.groups import Ranks


class PoolingLoop:
    """Drives one rank's scheduler and runner. The caller adds requests, and calls `step` repeatedly."""

    def __init__(self, plan: Plan, runner: "PoolingRunner", ranks: "Ranks") -> None:
        self.kv_tokens = plan.kv.tokens
        self.ranks = ranks
        self._scheduler = PackingScheduler(plan)
        self._runner = runner
        self._steps_ahead = 1 if plan.overlap else 0
        self._launched: deque[PendingVectors] = deque()

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def status(self, dp_rank: int) -> Status:
        return self._scheduler.status(dp_rank)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)

    def apply(self, op: Operation) -> Result:
        """Run a control message. There is no prefix cache to flush, and the others are for models that generate."""
        if not isinstance(op, Flush):
            raise RequestError("this is not supported for an embedding model or a cross-encoder")
        return Flushed(self.idle, self.kv_tokens, None)

    def step(self) -> StepOutput | None:
        """Launch one step and finish one, which under overlap scheduling is the previous, and return its output."""
        if step := self._scheduler.schedule():
            self._launched.append(self._runner.launch(step))
        if len(self._launched) > (self._steps_ahead if step else 0):
            return self._scheduler.commit(self._launched.popleft().wait())
        return None
