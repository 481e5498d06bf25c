"""Guard bytes around the tensors that a kernel receives or allocates, to catch out-of-bounds writes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    """Raised when a kernel writes out of bounds, or to a tensor that it may only read."""


class Guards(TorchFunctionMode):
    """A context in which `torch.empty`, `zeros`, `full` and their variants allocate tensors between guard bytes.

    Float tensors from `empty` start as NaN, so an output that was never written cannot pass by chance.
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
        """All the memory allocated in this context, including the guard bytes."""
        return [block for block, _ in self._blocks]

    def check(self) -> None:
        """Raise `StrayWrite` if any guard byte has changed."""
        guards = [
            (side, shape, guard)
            for block, shape in self._blocks
            for side, guard in {"before": block[:_GUARD_BYTES], "past": block[-_GUARD_BYTES:]}.items()
        ]
        if not _any_set(guard ^ _PATTERN for *_, guard in guards):
            return
        for side, shape, guard in guards:
            if count := int((guard != _PATTERN).sum()):
                raise StrayWrite(f"{count} bytes were written {side} a tensor of shape {shape}")


@contextmanager
def guarded(read_only: Sequence[Tensor], name: str) -> Iterator[None]:
    """Guard the tensors that the block allocates, and raise `StrayWrite` if it changes any `read_only` tensor."""
    copies = [each.clone() for each in read_only]
    with Guards() as guards:
        yield
    guards.check()
    pairs = zip(read_only, copies, strict=True)
    if _any_set(_bytes(copy).bitwise_xor_(_bytes(each)) for each, copy in pairs if each.numel()):
        raise StrayWrite(f"it wrote in or around {name}")


def _any_set(differences: Iterable[Tensor]) -> bool:
    """Return whether any byte is not zero. It waits for a GPU only once, as that is slow if others share the GPU."""
    largest = defaultdict(list)
    for each in differences:
        largest[each.device].append(each.max())  # On a CPU this is several times faster than `any`.
    return any(torch.stack(each).any() for each in largest.values())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8) if tensor.numel() else tensor
