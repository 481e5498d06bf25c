"""`Engine`'s methods for a trainer: replacing the weights, pausing, and sharing the device's memory."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from core.errors import CoreError, RequestError
from core.messages.rollouts import (
    ALL_TAGS,
    DEFAULT_GROUP,
    WAIT_SHARE,
    Continue,
    FromFiles,
    GroupBackend,
    JoinGroup,
    LeaveGroup,
    MemoryTag,
    Pause,
    PauseMode,
    Piece,
    ReleaseMemory,
    ResumeMemory,
    UpdateWeights,
)
from core.offline.driver import Driver
from core.offline.ranks import RankProcesses
from core.plan import Source
from core.planning.explain.result import PlanningResult
from core.planning.inputs.model.updates import UpdateChecker, described_tensors
from core.utils.disk import reporting_full_disk

_Checked = TypeVar("_Checked")


class Trainable:
    """The base class of `Engine`. Its methods have the names and meanings of the server's routes."""

    def __init__(self, driver: Driver, planning: PlanningResult) -> None:
        self._driver = driver
        self._planning = planning

    @property
    def weight_version(self) -> str:
        """The label that the latest update gave the weights, or else the `weight_version` flag."""
        return self._driver.weight_version

    def update_weights(
        self,
        tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        weight_version: str | None = None,
        flush_cache: bool = True,
    ) -> None:
        """Replace some or all of the model's weights in place. Open requests finish first, unless it is paused.

        Args:
            tensors: Whole, unsharded tensors on any device, such as a transformers model's `state_dict()`. Those that
                run as one matrix, such as a layer's `q_proj`, `k_proj` and `v_proj`, must come in the same call. With
                several ranks they pass through temporary files, so a process group is faster.
            weight_version: The label that later outputs carry. None keeps the present one.
            flush_cache: Whether to empty the prefix cache, whose KV the old weights computed.

        Raises:
            RequestError: A name, shape or dtype does not fit, or a backend cannot take updates. Nothing has changed.
            CoreError: The update broke off. The engine generates nothing until all weights have been sent again.
        """
        given = _plain_tensors(tensors)
        listed = described_tensors(list(given), *zip(*((t.dtype, t.shape) for t in given.values()), strict=True))
        pieces = self._checker.pieces(listed)
        if not isinstance(self._driver.loop, RankProcesses):
            self._update(UpdateWeights(pieces, None, flush_cache), weight_version, given)
            return
        with _saved(given, pieces) as files:
            self._update(UpdateWeights(pieces, files, flush_cache), weight_version)

    def update_weights_from_disk(
        self, model_path: str | PathLike[str], weight_version: str | None = None, flush_cache: bool = True
    ) -> None:
        """Like `update_weights`, from a whole checkpoint in a folder or on the hub. Only its weights are read."""
        op = self._checker.from_disk(fspath(model_path), self._planning.settings.download_dir, flush_cache)
        self._update(op, weight_version)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: GroupBackend = "nccl",
    ) -> None:
        """Join a trainer's process group, with the engine's ranks numbered from `rank_offset`. This waits for it."""
        timeout = self._planning.settings.watchdog_timeout * WAIT_SHARE
        op = JoinGroup(master_address, master_port, rank_offset, world_size, timeout, group_name, backend)
        self._driver.steer(_checked(msgspec.to_builtins(op), JoinGroup, "the group"))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        weight_version: str | None = None,
        flush_cache: bool = True,
    ) -> None:
        """Like `update_weights`, for tensors that the group's rank 0 broadcasts in this order.

        The parts of one matrix may come in different calls. The engine generates nothing until it has them all.
        """
        op = self._checker.from_group(group_name, described_tensors(names, dtypes, shapes), flush_cache)
        self._update(op, weight_version)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        """Leave a trainer's process group."""
        self._driver.steer(LeaveGroup(group_name))

    def pause_generation(self, mode: PauseMode = "abort") -> None:
        """Run nothing until `continue_generation`. Async calls wait meanwhile, and others raise `RequestError`.

        Args:
            mode: What happens to open requests. With `abort` they end, with their output so far. With `retract` they
                give up their KV, and recompute it later. With `in_place` they keep it, even across an update.
        """
        driver = self._driver
        with driver.lock:
            driver.steer(Pause(retracts=_checked(mode, PauseMode, "mode") != "in_place"))
            driver.is_paused = True
            aborted = list(driver.unfinished.values()) if mode == "abort" else []
            for generation in aborted:
                generation.finish("abort")
            driver.drop(aborted)

    def continue_generation(self) -> None:
        """End a pause."""
        with self._driver.lock:
            self._driver.steer(Continue())
            self._driver.is_paused = False

    def release_memory_occupation(
        self, tags: Sequence[MemoryTag] | None = None, backup_weights: bool | None = None
    ) -> None:
        """Give back device memory, for a trainer to use. This needs `enable_memory_saver`.

        Args:
            tags: What to release, of `weights`, `kv_cache` and `cuda_graph`; by default all. Graphs are always kept.
            backup_weights: Whether to keep the weights in host memory. Otherwise all of them must be updated after
                resuming. The default is the `enable_weights_cpu_backup` flag.
        """
        backs_up = self._planning.settings.enable_weights_cpu_backup if backup_weights is None else backup_weights
        op = ReleaseMemory(_checked(tags or ALL_TAGS, tuple[MemoryTag, ...], "tags"), backs_up)
        with self._driver.lock:
            self._driver.drain()
            self._driver.steer(op)

    def resume_memory_occupation(self, tags: Sequence[MemoryTag] | None = None) -> None:
        """Take back what was released. If the device has no room, this raises `RequestError`, and can be retried."""
        self._driver.steer(ResumeMemory(_checked(tags or ALL_TAGS, tuple[MemoryTag, ...], "tags")))

    @cached_property
    def _checker(self) -> UpdateChecker:
        return self._planning.update_checker()

    def _update(self, op: UpdateWeights, version: str | None, tensors: Mapping[str, Tensor] | None = None) -> None:
        driver, version = self._driver, _checked(version, str | None, "weight_version")
        with driver.lock:
            driver.drain()
            if failure := driver.steer(op, tensors).failure:
                raise CoreError(f"the update broke off, so all weights must be sent again: {failure}")
            driver.weight_version = driver.weight_version if version is None else version


def _checked(value: _Checked, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"{name} is invalid: {error}", name) from error


def _plain_tensors(tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            raise RequestError(f"{name} must be an ordinary tensor with its data; gather a sharded one", "tensors")
        if name in plain:
            raise RequestError(f"the update has {name} twice", "tensors")
        plain[name] = tensor.detach()
    if not plain:
        raise RequestError("the update has no tensors", "tensors")
    return plain


@contextmanager
def _saved(tensors: Mapping[str, Tensor], pieces: Mapping[str, Piece]) -> Iterator[FromFiles]:
    """Write the tensors that an update uses to temporary files, a gibibyte at a time, for other processes to read."""
    batches, size = [list[str]()], 0
    for name in dict.fromkeys(piece.name for piece in pieces.values()):
        if size > 2**30:
            batches, size = [*batches, []], 0
        batches[-1].append(name)
        size += tensors[name].nbytes
    with reporting_full_disk():
        temporary = tempfile.TemporaryDirectory(prefix="core-weights-")
    with temporary as folder:
        files = {f"{index}.safetensors": names for index, names in enumerate(batches)}
        for file, names in files.items():
            copies = {name: tensors[name].to("cpu", copy=True).contiguous() for name in names}
            with reporting_full_disk(folder):
                save_file(copies, Path(folder, file))
        yield FromFiles(Source(folder), tuple(files))
