"""Applies weight updates on one rank: reads their tensors from files, a process group or the caller, and loads them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from core.checkpoint.loader import open_files
from core.checkpoint.source import fetch
from core.checkpoint.updates.store import WeightStore
from core.engine.worker.training.trainer_group import TrainerGroup, first_line
from core.errors import RequestError
from core.messages.rollouts import FromFiles, FromGroup, JoinGroup, Piece, UpdateWeights
from core.plan import Plan

logger = logging.getLogger(__name__)

_WAITING_BYTES = 3 * 2**29
"""How much of a layer's experts may wait on the GPU for the rest. The KV pool leaves little more than this free."""

Stream = Iterable[tuple[str, Tensor]]


class WeightUpdates:
    """One rank's weights, and the trainers' groups that it has joined."""

    def __init__(
        self, plan: Plan, store: WeightStore, device: torch.device, rank: int, heartbeat: Callable[[], None]
    ) -> None:
        """`rank` counts over all replicas."""
        self.store = store
        self._plan = plan
        self._device = device
        self._rank = rank
        self._heartbeat = heartbeat
        self._groups: dict[str, TrainerGroup] = {}

    def check_possible(self) -> None:
        """Raise `RequestError` if a backend or the model's family would go on using the old weights."""
        if names := sorted({f"{each.id} (from {each.plugin})" for each in self._plan.fixed_weight_bindings}):
            hint = "choose another backend, as with --exclude-backend"
            raise RequestError(f"weights cannot be replaced, since `updatable` is not declared by {names[0]}; {hint}")
        if fault := self.store.derived.unrepeatable:
            raise RequestError(f"weights cannot be replaced, since {self._plan.model.factory} {fault}")

    def join(self, op: JoinGroup) -> None:
        self.check_possible()
        if op.group_name in self._groups:
            raise RequestError(f"the group {op.group_name!r} has already been joined; destroy it first", "group_name")
        ranks = self._plan.layout.ranks
        if not 1 <= op.rank_offset <= op.world_size - ranks:
            wanted = f"the trainer's rank 0 and the engine's {ranks} ranks from rank_offset {op.rank_offset}"
            raise RequestError(f"a world_size of {op.world_size} cannot hold {wanted}", "rank_offset")
        self._groups[op.group_name] = TrainerGroup(op, op.rank_offset + self._rank, self._device)

    def leave(self, group_name: str) -> None:
        """Leave a group. One that has failed, and so has been left already, is ignored."""
        if group := self._groups.pop(group_name, None):
            group.close()

    def checked(self, op: UpdateWeights, given: Mapping[str, Tensor], files: ExitStack) -> Stream:
        """Make the checks that need the loaded model, and return the update's tensors. Nothing changes."""
        self.check_possible()
        if isinstance(origin := op.origin, FromGroup):
            if origin.group_name not in self._groups:
                hint = "call init_weights_update_group first, and again after a broken update"
                raise RequestError(f"there is no group {origin.group_name!r}; {hint}", "group_name")
            return self._received(origin, op.pieces)
        if isinstance(origin, FromFiles):
            fetch(origin.source, origin.files)
            given = open_files([Path(origin.source.folder, name) for name in origin.files], files)
            if absent := {piece.name for piece in op.pieces.values()} - given.keys():
                raise RequestError(f"the weight files have changed since they were checked, and lack {min(absent)}")
        tensors = {name: _cut(given[piece.name], piece) for name, piece in op.pieces.items()}
        if lacking := self.store.absent_from(tensors):
            raise RequestError(f"the update lacks {lacking[0]}, which is loaded together with a tensor that it has")
        self.store.check_constants(tensors)
        return tensors.items()

    def load(self, op: UpdateWeights, tensors: Stream) -> str:
        """Load the tensors that `checked` returned. Returns why that broke off, or an empty string."""
        wait = torch.get_device_module(self._device).synchronize
        limit = _WAITING_BYTES if isinstance(op.origin, FromGroup) else float("inf")
        try:
            wait(self._device)  # The caller's tensors may still be being written on another stream.
            self.store.update(self._with_heartbeats(tensors), limit)
            wait(self._device)
        except Exception as error:
            logger.error("A weight update broke off: %s", first_line(error))
            return first_line(error)
        return ""

    def _with_heartbeats(self, tensors: Stream) -> Iterator[tuple[str, Tensor]]:
        for each in tensors:
            self._heartbeat()
            yield each

    def _received(self, origin: FromGroup, pieces: Mapping[str, Piece]) -> Iterator[tuple[str, Tensor]]:
        """Receive every tensor in turn, including those that the model does not use, and yield their pieces."""
        by_name = defaultdict(list)
        for described, piece in pieces.items():
            by_name[piece.name].append((described, piece))
        for name, dtype, shape in origin.tensors:
            self._heartbeat()
            tensor = self._groups[origin.group_name].receive(dtype, shape)
            yield from ((described, _cut(tensor, piece)) for described, piece in by_name[name])


def _cut(tensor: Tensor, piece: Piece) -> Tensor:
    return tensor if piece.expert is None else tensor[piece.expert, slice(*piece.rows)]
