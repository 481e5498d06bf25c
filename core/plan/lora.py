"""The plan for LoRA: which sites take adapters, the size of their slots, and the adapters to load at start-up."""

from msgspec import Struct

from core.plan.weights import Source


class AdaptedModule(Struct, frozen=True, array_like=True):
    """What an adapter adds to one linear module of the base model."""

    a: str
    """The name in the adapter's file of the down projection, `[rank, input features]`."""
    b: str
    """The name of the up projection, `[output features, rank]`."""
    rank: int
    scale: float


class Adapter(Struct, frozen=True, kw_only=True):
    """A LoRA adapter whose config and tensor headers fit the base model."""

    id: int
    """A positive number that no other adapter has had, so that a reused name cannot hit an old adapter's prefixes."""
    name: str
    path: str
    """The folder or hub id, as it was given."""
    pinned: bool
    """Whether the adapter keeps its slot once it has one."""
    source: Source
    file: str
    modules: dict[str, AdaptedModule]
    """By the name that the model's description gives the module."""

    @property
    def rank(self) -> int:
        return max(each.rank for each in self.modules.values())


class LoRAPlan(Struct, frozen=True, kw_only=True):
    """The limits that every adapter must keep to, and the adapters that the engine starts with."""

    slots: int
    """The number of adapters that the device holds, and so that one step can mix."""
    rank: int
    max_loaded: int | None
    """The most adapters in host memory, or None for no limit."""
    shapes: dict[str, tuple[int, int]]
    """The unsharded output and input features of every module that could take an adapter."""
    targeted: tuple[str, ...]
    """Those of the modules that have slots."""
    size: int
    """The bytes that the slots take on one device."""
    adapters: tuple[Adapter, ...]
