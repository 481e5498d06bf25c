"""Numerical checks of LoRA kernels: random adapters of unequal ranks, in batches that mix them with the base model."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from core.api import LoRABatch, LoRAKernel, LoRAWeights
from core.kernel_checks.compare import assert_close_in_blocks
from core.kernel_checks.graphs import capture
from core.kernel_checks.guards import guarded

Mix = Literal["mixed", "one adapter", "most tiles", "base only"]
"""How a step's tokens use the slots. With `most tiles`, every slot but the last has a single token."""
_BASE = -1


class LoRACase:
    """A test case for a `LoRAKernel`: one layer's slots, full of random adapters."""

    def __init__(self, kernel: LoRAKernel) -> None:
        self._kernel, self._need, self._context = kernel, kernel.need, kernel.context
        self._generator = torch.Generator(kernel.context.device).manual_seed(0)
        self._swaps = 0
        self.weights = self._random_weights()

    def inputs(self, tokens: int, mix: Mix = "mixed") -> tuple[Tensor, LoRABatch, Tensor]:
        """Generate the arguments of `run` that follow the weights."""
        return self._inputs(self._slots(tokens, mix))

    def check(self, tokens: int, mix: Mix = "mixed", replay: bool = False) -> None:
        """Check one step. With `replay`, capture a step of the base model and other adapters, and replay its graph."""
        slots, weights = self._slots(tokens, mix), self.weights
        x, batch, base = self._inputs(slots)
        if replay:
            static_x, static_batch, out = self.inputs(tokens, "base only")
            held = self._random_weights()
            _, again = capture(partial(self._kernel.run, held, static_x, static_batch, out), self._context.device)
            static = *_tensors(held, static_batch), static_x, out
            for destination, source in zip(static, (*_tensors(weights, batch), x, base), strict=True):
                destination.copy_(source)
            self._settle()
            again()
        else:
            with guarded([x, *_tensors(weights, batch)], "its inputs"):
                out = torch.empty_like(base).copy_(base)
                self._kernel.run(weights, x, batch, out)
        assert_close_in_blocks(out, (tokens, self._need.rows), self._reference, [x, slots, base], "none")
        if not torch.equal(out[slots == _BASE], base[slots == _BASE]):
            raise AssertionError("it changed the output of tokens that use no adapter")

    def check_swap(self, tokens: int) -> None:
        """Check that the kernel sees other adapters once they have been copied over those that it has already run."""
        self.check(tokens)
        new = self._random_weights()
        for name in ("a", "b", "ranks"):
            getattr(self.weights, name).copy_(getattr(new, name))
        self.check(tokens)

    def _random_weights(self) -> LoRAWeights:
        need, self._swaps = self._need, self._swaps + 1
        choices = torch.tensor([need.rank, 0, need.rank, max(need.rank // 2, 1), max(need.rank - 1, 1)])
        cycle = torch.arange(need.slots)[:, None] * 2 + torch.arange(need.parts) + 2 * (self._swaps - 1)
        ranks = choices[cycle % len(choices)].to(self._context.device, torch.int32)
        real = torch.arange(need.rank, device=ranks.device) < ranks[:, :, None]
        a = self._uniform(need.slots, need.parts, need.rank, need.columns).mul_(real[..., None] * need.columns**-0.5)
        b = self._uniform(need.slots, need.rank, need.rows)
        for part, own in enumerate(b.split(need.part_rows, dim=2)):
            own.mul_(real[:, part, :, None] * ranks[:, part, None, None].clamp(min=1) ** -0.5)
        return LoRAWeights(a, b, ranks)

    def _slots(self, tokens: int, mix: Mix) -> Tensor:
        """Return each token's slot."""
        last, device = self._need.slots - 1, self._context.device
        if mix == "most tiles":
            return torch.arange(tokens, device=device).clamp(max=last).flip(0)
        if mix != "mixed":
            return torch.full((tokens,), _BASE if mix == "base only" else 0, device=device)
        slots = torch.randint(_BASE, last + 1, (tokens,), device=device, generator=self._generator)
        slots[tokens // 2 : tokens // 2 + tokens // 4 + 1] = 0  # Like a prompt among decoding requests.
        return slots

    def _inputs(self, slots: Tensor) -> tuple[Tensor, LoRABatch, Tensor]:
        counts = torch.bincount(slots + 1, minlength=self._need.slots + 1)
        counts[0] = 0
        # The base model's tokens come last in `order`, where a kernel that reads too far will change them.
        order = slots.masked_fill(slots == _BASE, self._need.slots).argsort(stable=True)
        batch = LoRABatch(order.int(), counts.cumsum(0).int())
        x, base = (self._uniform(len(slots), width) for width in (self._need.columns, self._need.rows))
        self._settle()
        return x, batch, base

    def _settle(self) -> None:
        """Wait for the slots and the groups, which a kernel may read before the previous kernel has finished."""
        if self._context.device.type == "cuda":
            torch.cuda.synchronize(self._context.device)

    def _uniform(self, *shape: int) -> Tensor:
        empty = torch.empty(shape, device=self._context.device, dtype=self._context.dtype)
        return empty.uniform_(-1.7, 1.7, generator=self._generator)

    def _reference(self, x: Tensor, slots: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        expected = base.to(torch.float32, copy=True)
        for slot in set(slots.tolist()) - {_BASE}:
            own, ups = slots == slot, self.weights.b[slot].float().split(self._need.part_rows, dim=1)
            shrunk = torch.einsum("tc,prc->ptr", x[own].float(), self.weights.a[slot].float())
            expected[own] += torch.cat([each @ up for each, up in zip(shrunk, ups, strict=True)], dim=1)
        return expected, expected.new_full((len(x),), self._need.rows**0.5)


def _tensors(weights: LoRAWeights, batch: LoRABatch) -> list[Tensor]:
    return [weights.a, weights.b, weights.ranks, batch.order, batch.starts]
