"""The control operations that a trainer needs: pausing, replacing the weights, and releasing memory."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from core.plan import Source

PauseMode = Literal["abort", "retract", "in_place"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]
GroupBackend = Literal["nccl", "gloo"]
Port = Annotated[int, Meta(ge=1, le=65535)]
ALL_TAGS: tuple[MemoryTag, ...] = get_args(MemoryTag)
DEFAULT_GROUP = "weight_update_group"
WAIT_SHARE = 0.4
"""The share of `--watchdog-timeout` that a rank waits for a trainer. Connecting and meeting may each take that long."""


class Pause(Struct, frozen=True, tag=True):
    """Run no step until `Continue`. With `retracts`, running requests give up their KV, and are recomputed later."""

    retracts: bool


class Continue(Struct, frozen=True, tag=True):
    """End a pause."""


class HoldArrivals(Struct, frozen=True, tag=True):
    """Start or stop holding new requests back, so that the engine drains before an update."""

    holds: bool


class Piece(Struct, frozen=True, array_like=True):
    """Where an update has one of the model's tensors: under which name, and where in it if that stacks experts."""

    name: str
    expert: int | None = None
    rows: tuple[int, int] = (0, 0)


class FromFiles(Struct, frozen=True, tag=True):
    """An update's tensors are in these safetensors files."""

    source: Source
    files: tuple[str, ...]


class FromGroup(Struct, frozen=True, tag=True):
    """Rank 0 of a trainer's process group broadcasts an update's tensors. Each has a name, a dtype and a shape."""

    group_name: str
    tensors: list[tuple[str, str, tuple[int, ...]]]


class UpdateWeights(Struct, frozen=True, tag=True):
    """Replace some or all of the target model's weights. The frontend has checked their names, shapes and dtypes."""

    pieces: dict[str, Piece]
    """The tensors to replace, by the names that the model's description has for them."""
    origin: FromFiles | FromGroup | None
    """None if the caller shares the rank's process, and passes the tensors themselves."""
    flushes_cache: bool = True


class JoinGroup(Struct, frozen=True, tag=True):
    """Join a trainer's process group. The engine's ranks, over all replicas, are numbered from `rank_offset`."""

    master_address: str
    master_port: Port
    rank_offset: int
    world_size: int
    timeout: float
    """The seconds to wait for the trainer, now and for each broadcast."""
    group_name: str
    backend: GroupBackend


class LeaveGroup(Struct, frozen=True, tag=True):
    group_name: str


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Give back the device memory of `tags`. The weights are lost unless `backs_up_weights` is set."""

    tags: tuple[MemoryTag, ...]
    backs_up_weights: bool


class ResumeMemory(Struct, frozen=True, tag=True):
    tags: tuple[MemoryTag, ...]


class Condition(Struct, frozen=True, tag=True, kw_only=True):
    """The result of each of these operations: what state the replica is now in."""

    is_drained: bool = True
    """Whether no request is running or waiting, apart from those that `HoldArrivals` holds."""
    unfit: str | None = None
    """Why the model cannot run, if it cannot."""
    is_broken: bool = False
    """Whether an update broke off, and no whole one has succeeded since."""
    is_incomplete: bool = False
    """Whether some new tensors are waiting for the rest of their matrix."""
    failure: str | None = None
    """Why this operation, an update, broke off."""

    @classmethod
    def worst(cls, results: Sequence[object]) -> "Condition":
        """Merge the results of all replicas."""
        own = [each for each in results if isinstance(each, cls)]
        return cls(
            is_drained=all(each.is_drained for each in own),
            unfit=next((each.unfit for each in own if each.unfit), None),
            is_broken=any(each.is_broken for each in own),
            is_incomplete=any(each.is_incomplete for each in own),
            failure=next((each.failure for each in own if each.failure), None),
        )


RolloutOperation = (
    Pause | Continue | HoldArrivals | UpdateWeights | JoinGroup | LeaveGroup | ReleaseMemory | ResumeMemory
)
