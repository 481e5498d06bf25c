"""Control messages: operations on the engine itself, which every rank runs between two steps.

To add one, define its struct, list it in `Operation` and its result in `Result`, and handle it in
`core.engine.worker.control`.
"""

from msgspec import Struct

from core.messages.rollouts import Condition, RolloutOperation
from core.plan import Adapter


class Flush(Struct, frozen=True, tag=True):
    """Empty the prefix cache, if no request is running or waiting."""


class Flushed(Struct, frozen=True, tag=True):
    """The result of `Flush`."""

    done: bool
    free_tokens: int
    free_state_slots: int | None = None
    """The free slots of recurrent state, if the model has any."""


class LoadAdapter(Struct, frozen=True, tag=True):
    """Read a LoRA adapter, which has been checked against the plan, into host memory."""

    adapter: Adapter


class UnloadAdapter(Struct, frozen=True, tag=True):
    """Free a LoRA adapter whose requests have all finished or been aborted. An unknown id is ignored."""

    id: int


Operation = Flush | LoadAdapter | UnloadAdapter | RolloutOperation
Result = Flushed | Condition | None


class Control(Struct, frozen=True, tag=True):
    """Run `op` on every rank of a replica, after the commands that were sent before it."""

    id: int
    op: Operation


class ControlReply(Struct, frozen=True, tag=True):
    """The reply to a `Control`. One comes from each DP-attention group of each replica."""

    id: int
    result: Result = None
    error: str | None = None
    """Why the operation was refused, if any rank of the replica refused it."""
