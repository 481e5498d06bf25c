"""`WeightStore`, which remembers how each of a model's weights was loaded, and loads it again into the same memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from core.api import BuildContext
from core.api.models import ModelDescription
from core.checkpoint.assembly import Assembler, Shard
from core.checkpoint.loader import Fill, Index, filling_from
from core.checkpoint.updates.derived import DerivedTensors
from core.checkpoint.updates.nested import dense_tensors, overwrite, storages
from core.errors import CheckpointError
from core.plan import WeightsPlan

_Held = TypeVar("_Held")
Relocate = Callable[[Sequence[Tensor]], bool]
"""Moves tensors to memory that can be released, and returns whether any of them is now there."""


@dataclass(slots=True, eq=False)
class _Unit:
    """Weights that are loaded together: a plain tensor, or all that one call of a kernel's `prepare` takes."""

    load: Callable[[], Any]
    held: Any = None
    """What `load` first returned, which the model runs on."""
    sources: set[str] = field(default_factory=set)
    """The checkpoint tensors that must all have arrived before `load` can run again."""
    plain: set[str] = field(default_factory=set)
    """The plain tensors that `load` reads, which are units of their own."""
    buffers: list[Tensor | None] = field(default_factory=list)
    """The tensors that `load` assembled, in order. Those that `held` is a view of are kept, to be filled again."""
    arrived: dict[str, tuple[str, Tensor]] = field(default_factory=dict)
    """The new tensors that wait for the rest of `sources`, each with the name that it came under."""
    is_releasable: bool = False


class WeightStore(Assembler):
    """An `Assembler` that can replace what it has loaded. Tensors keep their addresses, since graphs hold those."""

    def __init__(
        self,
        model: ModelDescription,
        weights: WeightsPlan,
        context: BuildContext,
        fill: Fill,
        relocate: Relocate | None = None,
    ) -> None:
        super().__init__(model, weights, context, self._fill_and_note)
        self.derived = DerivedTensors()
        """Run the model's factory inside this, and then call `finish_loading`."""
        self._source = fill
        self._relocate = relocate
        self._units: list[_Unit] = []
        self._plain: dict[str, _Unit] = {}
        self._readers: defaultdict[str, list[_Unit]] = defaultdict(list)
        self._usual_names: dict[str, str] = {}
        """For each name that a checkpoint may give a tensor, the one that `_Unit.sources` uses."""
        self._loading: list[_Unit] = []
        """The units that are being loaded for the first time, the innermost last."""
        self._reusable: Iterator[Tensor | None] = iter(())
        self._constants: dict[str, tuple[Callable[[], Any], Any]] = {}
        """The tensors that no update may change, each with a function that reads it, and its value."""
        self._stale: set[_Unit] = set()

    def keep(self, load: Callable[[], _Held]) -> _Held:
        """Call `load`, which reads weights from this store, and keep its result up to date from then on."""
        held: _Held = self._first_load(load).held
        return held

    def keep_tensor(self, name: str, tensor: Tensor) -> None:
        """Fill a tensor that the caller owns, as a tower does, and keep it up to date."""

        def load() -> None:
            self._fill([name], tensor)

        self.keep(load)

    def tensor(self, name: str, shard: Shard) -> Tensor:
        if name not in self._plain:
            self._plain[name] = self._first_load(partial(self._read_tensor, name, shard))
        if self._loading:
            self._loading[-1].plain.add(name)
        held: Tensor = self._plain[name].held
        return held

    def scale(self, name: str) -> float:
        read = partial(super().scale, name)
        self._constants[name] = read, (value := read())
        return value

    def finish_loading(self) -> None:
        """Let go of the checkpoint, and note the values that the factory has turned into constants."""
        self._source, self._weights = filling_from({}), replace(self._weights, dummy=False)
        for name in self.derived.read_as_numbers:
            if unit := self._plain.get(name):
                self._constants[name] = unit.load, unit.held.to("cpu", copy=True)
            else:
                self.derived.unrepeatable = f"reads the values of {name}"

    @property
    def stale(self) -> list[str]:
        """The tensors that must be sent again, because their memory was released or their update broke off."""
        return sorted({name for unit in self._stale for name in unit.sources})

    @property
    def awaited(self) -> list[str]:
        """The tensors that others are waiting for, as `q_proj` waits for `k_proj` and `v_proj`."""
        return sorted({name for unit in self._units if unit.arrived for name in unit.sources - unit.arrived.keys()})

    def absent_from(self, names: Collection[str]) -> list[str]:
        """Return the tensors that are loaded together with one of `names`, but are not among them."""
        given = {self._usual_names.get(name, name) for name in names}
        return sorted({name for unit in self._units_of(names) for name in unit.sources - given})

    def check_constants(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise `CheckpointError` if these tensors would change a value that the model holds as a Python number."""
        for name in self._constants.keys() & tensors.keys():
            (read, value), self._source = self._constants[name], filling_from({name: tensors[name]})
            if not (torch.equal(read().cpu(), value) if isinstance(value, Tensor) else read() == value):
                raise CheckpointError(f"{name} differs, but it is built into the model; only a restart can change it")

    def update(self, tensors: Iterable[tuple[str, Tensor]], waiting_bytes: float = math.inf) -> None:
        """Load whole, unsharded tensors by their described names, each unit as soon as all its tensors are there.

        The tensors of an incomplete unit wait for a later call. They move to host memory at the end, or once they take
        more than `waiting_bytes`.
        """
        loaded: set[_Unit] = set()
        on_device: defaultdict[_Unit, int] = defaultdict(int)
        for name, tensor in tensors:
            self.check_constants({name: tensor})
            for unit in self._readers.get(usual := self._usual_names.get(name, name), ()):
                unit.arrived[usual] = name, tensor
                on_device[unit] += tensor.nbytes
                if len(unit.arrived) == len(unit.sources):
                    self._reload(unit)
                    loaded.add(unit)
                    del on_device[unit]
                elif on_device[unit] > waiting_bytes:
                    unit.arrived[usual] = name, tensor.cpu()
        for unit in on_device:
            unit.arrived = {usual: (name, tensor.cpu()) for usual, (name, tensor) in unit.arrived.items()}
        for unit in self._units:
            if not unit.sources and (unit in self._stale or any(self._plain[name] in loaded for name in unit.plain)):
                self._reload(unit)
        self.derived.recompute()

    def note_broken_update(self, names: Collection[str]) -> None:
        """Mark every matrix as stale, with the other tensors in `names`, since old and new weights may now be mixed."""
        for unit in self._units:
            unit.arrived.clear()
        self._stale |= self._units_of(names)
        self._stale |= {unit for unit in self._units if unit.held is not None} - set(self._plain.values())

    def note_released(self) -> None:
        """Mark the weights that `relocate` moved as stale."""
        self._stale |= {unit for unit in self._units if unit.is_releasable}

    def _units_of(self, names: Collection[str]) -> set[_Unit]:
        return {unit for name in names for unit in self._readers.get(self._usual_names.get(name, name), ())}

    def _first_load(self, load: Callable[[], Any]) -> _Unit:
        self._loading.append(unit := _Unit(load))
        with self.derived.paused():
            try:
                unit.held = load()
            finally:
                self._loading.pop()
            kept = storages(unit.held)
            unit.buffers = [each if storages(each) & kept else None for each in unit.buffers]
            if unit.sources:  # A plain tensor that was repacked with a matrix can change only together with it.
                unit.sources |= {name for name in unit.plain if not storages(self._plain[name].held) & kept}
            if self._relocate:
                shared = storages([self._plain[name].held for name in unit.plain])
                own = [each for each in dense_tensors([unit.held, unit.buffers]) if not storages(each) & shared]
                unit.is_releasable = self._relocate(own)
            self.derived.watch(min(unit.sources or unit.plain, default=""), unit.held)
        self._units.append(unit)
        for name in unit.sources:
            self._readers[name].append(unit)
        return unit

    def _reload(self, unit: _Unit) -> None:
        self._source, self._reusable = filling_from(dict(unit.arrived.values())), iter(unit.buffers)
        try:
            overwrite(unit.held, unit.load())
        finally:
            self._source, self._reusable = filling_from({}), iter(())
        unit.arrived.clear()
        self._stale.discard(unit)

    def _fill_and_note(self, names: Sequence[str], destination: Tensor, index: Index = ()) -> str:
        if self._loading:
            self._loading[-1].sources.add(names[0])
            self._usual_names |= dict.fromkeys(names[1:], names[0])
        return self._source(names, destination, index)

    def _buffer(self, shape: Sequence[int], dtype: str | None) -> Tensor:
        """Reuse the first load's buffer if the model runs on it, so that an update needs no memory for a second."""
        if (buffer := next(self._reusable, None)) is None:
            buffer = super()._buffer(shape, dtype)
        if self._loading:
            self._loading[-1].buffers.append(buffer)
        return buffer
