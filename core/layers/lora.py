"""LoRA on the device: the adapted linear layer, the adapters' slots, and the host's copy of every loaded adapter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from core.api import BuildContext, LoRABatch, LoRAKernel, LoRANeed, LoRAWeights
from core.api.models import Matrix, Part
from core.checkpoint.source import fetch
from core.errors import CheckpointError
from core.layers.linear import Linear
from core.plan import Adapter, Binding, Plan

_INTS_PER_ALIGNMENT = 4


@dataclass(frozen=True, slots=True)
class AdaptedLinear(Linear):
    """A linear layer to whose output each token's adapter adds. If it is row-parallel, so is the adapter's share."""

    lora: LoRAKernel
    slots: LoRAWeights
    batch: LoRABatch

    def __call__(self, x: Tensor) -> Tensor:
        out = self.kernel.run(self.weights, x)
        self.lora.run(self.slots, x, self.batch, out)
        return out


@dataclass(frozen=True, slots=True)
class _Site:
    matrix: Matrix
    kernel: LoRAKernel
    slots: LoRAWeights

    @property
    def modules(self) -> Iterator[tuple[str, list[Part]]]:
        """Each part's module, with the runs of its output features that this rank holds."""
        return ((name, list(runs)) for name, runs in groupby(self.matrix.parts, lambda part: part.name))


class LoRAPool:
    """Holds this rank's shard of every loaded adapter in host memory, and of some of them in slots on the device."""

    def __init__(self, plan: Plan, context: BuildContext, kernels: Mapping[Binding, Any], tp_rank: int) -> None:
        """Allocate empty slots for the sites of the LoRA bindings among `kernels`, and load the plan's adapters."""
        assert plan.lora is not None
        self._context, self._tp_rank = context, tp_rank
        self._shapes = plan.lora.shapes
        matrices = {site.name: site.matrix for site in plan.model.linears}
        self._sites = {
            name: _Site(matrices[name], kernel, self._empty_slots(binding.need))
            for binding, kernel in kernels.items()
            if isinstance(binding.need, LoRANeed)
            for name in binding.sites
        }
        self.order_start = plan.lora.slots + 1 + -(plan.lora.slots + 1) % _INTS_PER_ALIGNMENT
        self.groups = torch.zeros(self.order_start + context.max_tokens, dtype=torch.int32, device=context.device)
        """The memory of `batch`: its `starts`, and from `order_start` on its `order`. One copy updates both."""
        self.batch = LoRABatch(self.groups[self.order_start :], self.groups[: plan.lora.slots + 1])
        self._on_host: dict[int, list[LoRAWeights]] = {}
        """By adapter id, one slot's worth for each site, cut to the adapter's own rank there."""
        self._in_slots = [0] * plan.lora.slots
        for adapter in plan.lora.adapters:
            self.load(adapter)

    def adapted(self, site: str, base: Linear) -> Linear:
        """Return a site's linear layer with its slots, or as it is if it has none."""
        own = self._sites.get(site)
        return AdaptedLinear(base.kernel, base.weights, own.kernel, own.slots, self.batch) if own else base

    @torch.inference_mode()
    def load(self, adapter: Adapter) -> None:
        """Read an adapter into host memory. Raises `CheckpointError`, and changes nothing, if that fails."""
        fetch(adapter.source, [adapter.file])
        path, held = Path(adapter.source.folder, adapter.file), self._host_memory(adapter)
        try:
            with safe_open(path, "pt") as file:
                for site, own in zip(self._sites.values(), held, strict=True):
                    self._read(adapter, file, site, own)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot load {path}: {error}") from error
        self._on_host[adapter.id] = held

    def unload(self, adapter_id: int) -> None:
        self._on_host.pop(adapter_id, None)

    def swap_in(self, adapter_id: int, slot: int) -> None:
        """Queue the copy of an adapter into a slot, unless it is there. Earlier steps still see the old one."""
        if self._in_slots[slot] == adapter_id:
            return
        self._in_slots[slot] = adapter_id
        for site, own in zip(self._sites.values(), self._on_host[adapter_id], strict=True):
            a, b, rank = site.slots.a[slot], site.slots.b[slot], len(own.b)
            if rank < len(b):
                a.zero_()
                b.zero_()
            a[:, :rank].copy_(own.a, non_blocking=True)
            b[:rank].copy_(own.b, non_blocking=True)
            site.slots.ranks[slot].copy_(own.ranks, non_blocking=True)

    def _empty_slots(self, need: LoRANeed) -> LoRAWeights:
        device, dtype = self._context.device, self._context.dtype
        return LoRAWeights(
            torch.zeros((need.slots, need.parts, need.rank, need.columns), dtype=dtype, device=device),
            torch.zeros((need.slots, need.rank, need.rows), dtype=dtype, device=device),
            torch.zeros((need.slots, need.parts), dtype=torch.int32, device=device),
        )

    def _host_memory(self, adapter: Adapter) -> list[LoRAWeights]:
        """Allocate an adapter's zeroed tensors, as views of two blocks, because pinning memory is slow."""
        needs, pinned = [site.kernel.need for site in self._sites.values()], self._context.device.type == "cuda"
        ranks = [
            [adapter.modules[name].rank if name in adapter.modules else 0 for name, _ in site.modules]
            for site in self._sites.values()
        ]
        all_ranks = torch.tensor([each for own in ranks for each in own], dtype=torch.int32)
        all_ranks = all_ranks.pin_memory() if pinned else all_ranks
        shapes = [
            torch.Size(shape)
            for need, own in zip(needs, ranks, strict=True)
            for shape in ((need.parts, max(own), need.columns), (max(own), need.rows))
        ]
        sizes = [shape.numel() for shape in shapes]
        block = torch.zeros(sum(sizes), dtype=self._context.dtype, pin_memory=pinned)
        views = [each.view(shape) for each, shape in zip(block.split(sizes), shapes, strict=True)]
        return list(map(LoRAWeights, views[0::2], views[1::2], all_ranks.split([need.parts for need in needs])))

    def _read(self, adapter: Adapter, file: Any, site: _Site, into: LoRAWeights) -> None:
        """Read this rank's shard of an adapter's modules in one site. It is sharded exactly as the base weights are."""
        matrix, tp_rank = site.matrix, self._tp_rank
        column = matrix.column_starts[tp_rank] if matrix.column_starts else 0
        parts = zip(site.modules, into.a, into.b.split(site.kernel.need.part_rows, dim=1), strict=True)
        for (name, runs), own_a, own_b in parts:
            if not (module := adapter.modules.get(name)):
                continue
            a, b, (rows, columns) = file.get_tensor(module.a), file.get_tensor(module.b), self._shapes[name]
            if (a.shape, b.shape) != ((module.rank, columns), (rows, module.rank)):
                raise CheckpointError(f"{adapter.file} of {adapter.name} has changed since its header was read")
            own_a[: module.rank] = a.narrow(1, column, matrix.columns)
            shard = torch.cat([b.narrow(0, run.starts[tp_rank] if run.starts else 0, run.rows) for run in runs])
            own_b[: module.rank] = shard.T.float() * module.scale
        # A sum is finite only if all its terms are, and is much faster than a test of each.
        if not (into.a.sum(dtype=torch.float32) + into.b.sum(dtype=torch.float32)).isfinite():
            raise CheckpointError(f"{adapter.name} has weights in {matrix.parts[0].name}'s layer that are not finite")
