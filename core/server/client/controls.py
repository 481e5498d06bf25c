"""Sends control messages to every replica, and collects their replies."""

import asyncio
from itertools import count

from core.errors import RequestError
from core.messages.control import Control, ControlReply, Operation, Result
from core.plan import Layout
from core.server.client.engine_process import EngineProcesses


class Controls:
    """The control messages that await their replies. All ranks run them in the order in which they were sent."""

    def __init__(self, engine: EngineProcesses, layout: Layout) -> None:
        self._engine = engine
        self._layout = layout
        self._ids = count()
        self._waiting: dict[int, tuple[list[ControlReply], asyncio.Event]] = {}
        self._failure: RequestError | None = None

    async def run(self, op: Operation) -> list[Result]:
        """Run `op` on every rank, and return the result of each DP-attention group of each replica.

        Raises a 400 `RequestError` if any rank refuses, and a 503 if the engine has failed. If the caller is cancelled,
        as by a disconnect, the ranks still run the operation.
        """
        if self._failure:
            raise self._failure
        control = Control(next(self._ids), op)
        replies, complete = self._waiting[control.id] = ([], asyncio.Event())
        try:
            for replica in range(self._layout.replicas):
                self._engine.send(replica, [control])
            await complete.wait()
        finally:
            del self._waiting[control.id]
        if self._failure:
            raise self._failure
        if error := next((each.error for each in replies if each.error), None):
            raise RequestError(error)
        return [each.result for each in replies]

    def deliver(self, reply: ControlReply) -> None:
        if waiting := self._waiting.get(reply.id):
            replies, complete = waiting
            replies.append(reply)
            if len(replies) == self._layout.replicas * self._layout.attention_dp:
                complete.set()

    def fail(self, failure: RequestError) -> None:
        """Make every waiting and later call raise `failure`."""
        self._failure = failure
        for _, complete in self._waiting.values():
            complete.set()
