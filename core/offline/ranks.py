"""Lets `Engine` run a plan of several ranks, in the same processes as `core serve` starts."""

import weakref
from collections import deque
from itertools import count

from msgspec.structs import replace

from core.errors import RequestError
from core.messages import Abort, Command, Control, ControlReply, Ready, Request, StepOutput, Vocabulary
from core.messages.control import Operation, Result
from core.plan import Plan
from core.server.client.engine_process import EngineProcesses
from core.server.client.router import Router


class RankProcesses:
    """Stands in for an `EngineLoop`. The ranks run by themselves, so a step only waits for their next output."""

    idle = True
    """The ranks finish their steps in flight without being asked."""

    def __init__(self, plan: Plan, log_level: str, watchdog_timeout: float) -> None:
        """Start the ranks, and wait until they have loaded the model."""
        self._layout = plan.layout
        self._processes = EngineProcesses(plan, log_level, watchdog_timeout)
        self.close = weakref.finalize(self, self._processes.close)
        self._router = Router(plan.layout.replicas * plan.layout.attention_dp)
        self._dp_ranks: dict[int, int] = {}
        self._outputs: deque[StepOutput] = deque()
        self._replies: list[ControlReply] = []
        self._control_ids = count()
        self._has_vocabulary = False
        try:
            self._processes.start(None)
            ready = 0
            while ready < plan.layout.replicas:
                ready += sum(isinstance(event, Ready) for event in self._processes.wait())
        except BaseException:
            self.close()
            raise
        self._processes.start_watchdog()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        if not self._has_vocabulary:
            self._send_to_all(vocabulary)
        self._has_vocabulary = True

    def add(self, request: Request) -> None:
        self._dp_ranks[request.id] = dp_rank = self._router.route(request.prompt, request.cache_namespace)
        replica, group = divmod(dp_rank, self._layout.attention_dp)
        self._processes.send(replica, [replace(request, group=group)])

    def abort(self, request_id: int) -> None:
        """Forget a request, finished or not."""
        self._router.release(dp_rank := self._dp_ranks.pop(request_id))
        self._processes.send(dp_rank // self._layout.attention_dp, [Abort(request_id)])

    def step(self) -> StepOutput | None:
        """Return the next output, or None if some other event came first."""
        if not self._outputs:
            self._receive()
        return self._outputs.popleft() if self._outputs else None

    def settle(self) -> list[StepOutput]:
        """Return the outputs that have been received, such as those that came before a control message's reply."""
        outputs, self._outputs = list(self._outputs), deque()
        return outputs

    def control(self, op: Operation) -> list[Result]:
        """Run `op` on every rank, and return each DP rank's result. Raises `RequestError` if any rank refuses."""
        self._send_to_all(Control(next(self._control_ids), op))
        while len(self._replies) < self._layout.replicas * self._layout.attention_dp:
            self._receive()
        replies, self._replies = self._replies, []
        if error := next((each.error for each in replies if each.error), None):
            raise RequestError(error)
        return [each.result for each in replies]

    def _send_to_all(self, command: Command) -> None:
        for replica in range(self._layout.replicas):
            self._processes.send(replica, [command])

    def _receive(self) -> None:
        for event in self._processes.wait():
            if isinstance(event, StepOutput):
                self._outputs.append(event)
            elif isinstance(event, ControlReply):
                self._replies.append(event)
