"""Guard bytes around the memory that a kernel gets or makes, to catch writes that miss their tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GUARD_BYTES = 2**16
_PATTERN = 0xA5
_UNFILLED = {torch.empty, torch.empty_like, Tensor.new_empty}
_FILLED = {torch.zeros, torch.zeros_like, Tensor.new_zeros, torch.full, torch.full_like, Tensor.new_full}


class StrayWrite(AssertionError):
    """A kernel changed memory that was not its to change."""


class Guards(TorchFunctionMode):
    """While it is entered, tensors from `empty`, `zeros`, `full` and their kin lie between guard bytes.

    Floats from `empty` start as NaN, so that a result which was never written cannot pass by luck.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[tuple[Tensor, list[int]]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        if func not in _UNFILLED and func not in _FILLED:
            return made
        if not made.numel() or not made.is_contiguous() or made.is_meta or (kwargs or {}).get("pin_memory"):
            return made
        block = made.new_full((made.nbytes + 2 * _GUARD_BYTES,), _PATTERN, dtype=torch.uint8)
        self._blocks.append((block, list(made.shape)))
        inner = block[_GUARD_BYTES:-_GUARD_BYTES]
        if func in _FILLED:
            inner.copy_(_bytes(made))
        elif made.is_floating_point():
            inner.fill_(0xFF)
        return inner.view(made.dtype).view(made.shape)

    @property
    def memory(self) -> list[Tensor]:
        """All that was made, with its guards."""
        return [block for block, _ in self._blocks]

    def check(self) -> None:
        for block, shape in self._blocks:
            for side, guard in {"before": block[:_GUARD_BYTES], "past": block[-_GUARD_BYTES:]}.items():
                if count := int((guard != _PATTERN).sum()):
                    raise StrayWrite(f"{count} bytes were written {side} a tensor of shape {shape}")


@contextmanager
def guarded(read_only: Sequence[Tensor], name: str) -> Iterator[None]:
    """Guards what the block allocates, and holds it to leave these tensors as they are."""
    copies = [each.clone() for each in read_only]
    with Guards() as guards:
        yield
    guards.check()
    if not all(torch.equal(_bytes(each), _bytes(copy)) for each, copy in zip(read_only, copies, strict=True)):
        raise StrayWrite(f"it wrote in or around {name}")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8) if tensor.numel() else tensor
