"""Carries out a trainer's calls to the server, one at a time: pauses, weight updates and releases of memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from core.errors import RequestError
from core.messages.rollouts import (
    Condition,
    Continue,
    HoldArrivals,
    Pause,
    PauseMode,
    ReleaseMemory,
    ResumeMemory,
    RolloutOperation,
    UpdateWeights,
)
from core.server.client.detached import to_completion
from core.server.client.dispatcher import Dispatcher

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.05
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Method = Callable[Concatenate["Rollouts", _Arguments], Awaitable[_Result]]


def _in_turn(method: _Method[_Arguments, _Result]) -> _Method[_Arguments, _Result]:
    """Make a method wait for earlier calls, and run to its end even if its client disconnects."""

    @wraps(method)
    async def shielded(self: "Rollouts", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        async def locked() -> _Result:
            async with self.turn:
                return await method(self, *args, **kwargs)

        return await to_completion(locked())

    return shielded


class Rollouts:
    """Sends a trainer's operations to the engine, and keeps `Dispatcher.weights` up to date with their results."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.turn = asyncio.Lock()
        self._dispatcher = dispatcher
        self._state = dispatcher.weights
        self._has_begun = False

    @_in_turn
    async def run(self, op: RolloutOperation) -> None:
        await self._steer(op)

    async def pause(self, mode: PauseMode) -> None:
        """Stop generating. This does not wait its turn, since an earlier call may be waiting for requests to finish."""

        async def stop() -> None:
            await self._steer(Pause(retracts=mode != "in_place"))
            self._state.pause = mode
            if mode == "abort":
                self._dispatcher.abort(None)
            logger.info("Paused generation, in the mode %s", mode)

        await to_completion(stop())

    @_in_turn
    async def proceed(self) -> None:
        """End a pause, and any update that was begun."""
        await self._steer(Continue())
        self._state.pause, self._has_begun = None, False
        await self._admit()
        logger.info("Continued generation")

    @_in_turn
    async def begin_update(self) -> None:
        """Let the open requests finish, and hold new ones until `end_update`, so that none sees half an update."""
        await self._drain()
        self._has_begun = True
        logger.info("A weight update has begun, and requests wait until it ends")

    @_in_turn
    async def end_update(self) -> None:
        self._has_begun = False
        await self._admit()
        if (condition := self._state.condition).is_incomplete or condition.is_broken:
            raise RequestError(str(condition.unfit))
        logger.info("The weight update has ended, at the version %r", self._state.version)

    @_in_turn
    async def update(self, op: UpdateWeights, version: str | None, aborts: bool) -> int:
        """Replace weights, and return how many requests had to wait for that."""
        if aborts:
            self._dispatcher.abort(None)
        async with self._drained():
            waiting = self._dispatcher.open_sequences
            if failure := (await self._steer(op)).failure:
                logger.error("A weight update broke off, so health checks fail until a whole one succeeds: %s", failure)
                raise RequestError(f"the update broke off, so all weights must be sent again: {failure}", status=500)
            self._state.version = self._state.version if version is None else version
        level = logging.DEBUG if self._has_begun else logging.INFO  # Such an update may take hundreds of calls.
        logger.log(level, "Updated %d tensors, at the version %r", len(op.pieces), self._state.version)
        self._dispatcher.in_flight.health.retry()
        return waiting

    @_in_turn
    async def release(self, op: ReleaseMemory) -> None:
        async with self._drained():
            await self._steer(op)
        logger.info("Released the memory of %s", ", ".join(op.tags))

    @_in_turn
    async def resume(self, op: ResumeMemory) -> None:
        try:
            await self._steer(op)
        except RequestError:
            await self._steer(HoldArrivals(self._state.holds_arrivals))  # Another replica may have found room.
            raise
        logger.info("Resumed the memory of %s", ", ".join(op.tags))

    @asynccontextmanager
    async def _drained(self) -> AsyncIterator[None]:
        await self._drain()
        try:
            yield
        finally:
            if not self._has_begun:
                await self._admit()

    async def _drain(self) -> None:
        """Hold new requests back, and wait for the others to finish, unless they cannot run now."""
        self._state.holds_arrivals = True
        while True:
            condition = await self._steer(HoldArrivals(True))
            if condition.is_drained or condition.unfit or self._state.pause:
                return
            await asyncio.sleep(_DRAIN_POLL_S)

    async def _admit(self) -> None:
        condition = await self._steer(HoldArrivals(False))
        self._state.holds_arrivals = False
        if condition.is_broken and not self._state.pause:
            self._dispatcher.fail_open_requests(RequestError(str(condition.unfit), status=503))

    async def _steer(self, op: RolloutOperation) -> Condition:
        self._state.condition = Condition.worst(await self._dispatcher.controls.run(op))
        return self._state.condition
