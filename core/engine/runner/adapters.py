"""Tells the LoRA kernels which adapter each token of a forward pass uses."""

from collections.abc import Sequence

import numpy as np

from core.engine.step import NO_ADAPTER_SLOT, NO_INTS, Admission, Chunk, Ints
from core.engine.transfer import upload
from core.layers.lora import LoRAPool
from core.plan import Plan


class AdapterRouter:
    """Groups a pass's tokens by slot on the host, and writes the groups where graphs read them."""

    def __init__(self, pool: LoRAPool, plan: Plan) -> None:
        self._pool = pool
        self._slots = np.full(plan.max_sequences + 1, NO_ADAPTER_SLOT, np.int32)
        """The slot of each request index."""
        self._routed = NO_INTS
        """The slot of each token of the latest pass. Most decode steps repeat it, and so upload nothing."""
        pool.groups.zero_()

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Note each new request's slot, and swap its adapter in."""
        for each in admissions:
            self._slots[each.request_index] = each.adapter_slot
            if each.adapter:
                self._pool.swap_in(each.adapter, each.adapter_slot)
        if admissions:  # The device's memory may have been released since the last request.
            self._routed = NO_INTS

    def route(self, decode_rows: Ints, chunks: Sequence[Chunk] = (), width: int = 1) -> None:
        """Prepare for a pass of the target over the decoding requests, of `width` tokens each, and then the chunks."""
        prompts = (self._slots[[each.request_index]].repeat(len(each.tokens)) for each in chunks)
        slots = np.concatenate([self._slots[decode_rows].repeat(width), *prompts])
        if len(slots) and np.array_equal(slots, self._routed):
            return
        self._routed, pool = slots, self._pool
        adapted = np.flatnonzero(slots != NO_ADAPTER_SLOT)
        starts = np.bincount(slots[adapted] + 1, minlength=pool.order_start).cumsum()
        groups = np.concatenate([starts, adapted[slots[adapted].argsort(kind="stable")]]).astype(np.int32)
        pool.groups[: len(groups)] = upload(groups, pool.groups.device)
