"""Runs a trainer's control operations on one rank, and stops the engine while its model cannot run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from core.engine.memory.saver import MemoryPool
from core.engine.scheduler.scheduler import Scheduler
from core.engine.worker.training.trainer_group import first_line
from core.engine.worker.training.weight_updates import WeightUpdates
from core.errors import CheckpointError, RequestError
from core.layers.groups import Group
from core.messages.rollouts import (
    Condition,
    Continue,
    FromGroup,
    HoldArrivals,
    JoinGroup,
    LeaveGroup,
    MemoryTag,
    Pause,
    ReleaseMemory,
    ResumeMemory,
    RolloutOperation,
    UpdateWeights,
)

_Result = TypeVar("_Result")


class Loop(Protocol):
    """What `Rollouts` needs of the `EngineLoop` that holds it."""

    scheduler: Scheduler
    is_stopped: bool

    @property
    def is_drained(self) -> bool: ...

    def hold_arrivals(self, holds: bool) -> None: ...


class Rollouts:
    """Pauses a rank, replaces its weights and releases its memory. All ranks of a replica refuse or act together."""

    def __init__(
        self,
        updates: WeightUpdates,
        pools: Mapping[MemoryTag, MemoryPool],
        cpu_group: Group,
        after_updates: Sequence[Callable[[], None]],
    ) -> None:
        """`pools` is empty without `--enable-memory-saver`.

        `after_updates` renew what was computed from the weights. All ranks call them together, once the model has new
        weights and is about to run again.
        """
        self._after_updates = after_updates
        self._has_new_weights = False
        self._updates = updates
        self._pools = pools
        self._cpu_group = cpu_group
        self._is_paused = False
        self._broken_by: str | None = None

    @torch.inference_mode()
    def apply(self, engine: Loop, op: RolloutOperation, given: Mapping[str, Tensor] | None = None) -> Condition:
        """Run an operation, while no step is in flight. `given` has the tensors of an update from this process."""
        failure = None
        match op:
            case Pause():
                self._is_paused = True
                if op.retracts:
                    engine.scheduler.retract_all()
            case Continue():
                self._is_paused = False
            case HoldArrivals():
                engine.hold_arrivals(op.holds)
            case JoinGroup():
                self._join(op)
            case LeaveGroup():
                self._updates.leave(op.group_name)
            case UpdateWeights():
                failure = self._update(engine, op, given or {})
            case ReleaseMemory():
                self._together(lambda: self._check_release(engine, op))
                self._release(engine, op)
            case ResumeMemory():
                self._resume(op)
        return self._condition(engine, failure)

    def _join(self, op: JoinGroup) -> None:
        has_joined = False

        def join() -> None:
            nonlocal has_joined
            self._updates.join(op)
            has_joined = True

        try:
            self._together(join)
        except RequestError:
            if has_joined:
                self._updates.leave(op.group_name)
            raise

    def _update(self, engine: Loop, op: UpdateWeights, given: Mapping[str, Tensor]) -> str | None:
        if "weights" in self._released:
            raise RequestError("the weights' memory is released; call resume_memory_occupation first")
        with ExitStack() as files:
            tensors = self._together(lambda: self._updates.checked(op, given, files))
            failure = self._first_of_any_rank(self._updates.load(op, tensors))
        self._has_new_weights = True
        if failure:
            self._broken_by = failure
            self._updates.store.note_broken_update(op.pieces)
            if isinstance(op.origin, FromGroup):  # The ranks may now be at different broadcasts.
                self._updates.leave(op.origin.group_name)
        if op.flushes_cache or failure:
            engine.scheduler.drop_prefix_cache()
        return failure

    def _check_release(self, engine: Loop, op: ReleaseMemory) -> None:
        self._check_pools()
        if "kv_cache" in op.tags and engine.scheduler.has_running:
            raise RequestError("requests are holding KV; pause in the mode abort or retract to release it")
        if "weights" in op.tags:
            self._updates.check_possible()
            if op.backs_up_weights:
                self._pools["weights"].prepare_backup()

    def _release(self, engine: Loop, op: ReleaseMemory) -> None:
        if "kv_cache" in op.tags:
            engine.scheduler.drop_prefix_cache()
            self._pools["kv_cache"].release()
        if "weights" in op.tags and "weights" not in self._released:
            self._pools["weights"].release(op.backs_up_weights)
            if not op.backs_up_weights:
                self._updates.store.note_released()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _resume(self, op: ResumeMemory) -> None:
        self._check_pools()
        pools = [pool for tag, pool in self._pools.items() if tag in op.tags]
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # A trainer in this process leaves its freed memory there.

        def map_all() -> None:
            for pool in pools:
                pool.map()

        try:
            self._together(map_all)
        except RequestError as error:
            for pool in pools:
                pool.unmap()
            raise RequestError(f"the memory stays released: {error}") from error
        for pool in pools:
            pool.restore()

    def _check_pools(self) -> None:
        if not self._pools:
            raise RequestError("memory can be released and resumed only with --enable-memory-saver")

    @property
    def _released(self) -> list[MemoryTag]:
        return [tag for tag, pool in self._pools.items() if pool.is_released]

    def _condition(self, engine: Loop, failure: str | None) -> Condition:
        """Find out whether the model can run, and stop or start the engine to match. Ranks hold different experts."""
        store = self._updates.store
        stale, awaited = (self._first_of_any_rank(next(iter(names), "")) for names in (store.stale, store.awaited))
        self._broken_by = self._broken_by if stale else None
        unfit = None
        if self._released:
            unfit = f"the memory of {' and '.join(self._released)} is released; call resume_memory_occupation"
        elif stale:
            cause = f"an update broke off ({self._broken_by})" if self._broken_by else "the weights were released"
            unfit = f"{cause}, so all weights must be sent again, and {stale} has not been"
        elif awaited:
            unfit = f"an update is waiting for {awaited}, which is loaded together with a tensor that has arrived"
        engine.is_stopped = self._is_paused or unfit is not None
        if self._has_new_weights and not engine.is_stopped:
            self._has_new_weights = False
            for renew in self._after_updates:
                renew()
        return Condition(
            is_drained=engine.is_drained,
            unfit=unfit,
            is_broken=self._broken_by is not None,
            is_incomplete=bool(awaited),
            failure=failure,
        )

    def _together(self, work: Callable[[], _Result]) -> _Result:
        """Run `work`, and raise `RequestError` on every rank if it is refused on any."""
        try:
            result = work()
        except (RequestError, CheckpointError, torch.OutOfMemoryError) as error:
            raise RequestError(self._first_of_any_rank(first_line(error)) or "") from error
        if refusal := self._first_of_any_rank(""):
            raise RequestError(refusal)
        return result

    def _first_of_any_rank(self, text: str) -> str | None:
        return next(filter(None, self._cpu_group.all_gather_text(text)), None)
