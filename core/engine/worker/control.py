"""Runs control messages on a rank, between two steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from core.engine.worker.pooling_loop import PoolingLoop
from core.errors import CheckpointError, RequestError
from core.messages.control import Control, ControlReply, Flush, Flushed, LoadAdapter, Operation, Result, UnloadAdapter

if TYPE_CHECKING:
    from torch import Tensor

    from core.engine.worker.loop import EngineLoop
    from core.layers.groups import Group


def apply(engine: "EngineLoop", op: Operation, tensors: Mapping[str, "Tensor"] | None = None) -> Result:
    """Run one operation on this rank, once `engine.settle` has left no step in flight.

    To refuse it, raise `RequestError` or `CheckpointError`. `tensors` are those of an update from this process.
    """
    match op:
        case Flush():
            return Flushed(engine.flush_cache(), engine.free_tokens, engine.free_state_slots)
        case LoadAdapter():
            engine.load_adapter(op.adapter)
        case UnloadAdapter():
            engine.unload_adapter(op.id)
        case _:
            return engine.rollouts.apply(engine, op, tensors)
    return None


def answer(engine: "EngineLoop | PoolingLoop", control: Control, cpu_group: "Group") -> ControlReply:
    """Run a control message, as every rank in `cpu_group` does at the same step. If one refuses it, all say so."""
    result, error = None, ""
    try:
        result = engine.apply(control.op) if isinstance(engine, PoolingLoop) else apply(engine, control.op)
    except (RequestError, CheckpointError) as refusal:
        error = str(refusal)
    error = next(filter(None, cpu_group.all_gather_text(error)), "")
    return ControlReply(control.id, error=error) if error else ControlReply(control.id, result)
