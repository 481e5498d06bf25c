"""The four hooks, called once at start-up on each module in the entry-point group `core.plugins`."""

from collections.abc import Sequence
from typing import Protocol

import pluggy

from core.api.declarations import AttentionBackend, MoEBackend, QuantBackend, SpeculativeBackend
from core.api.storage import KVLayout, WeightFormat

PROJECT = "core"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class Hooks(Protocol):
    @hookspec
    def core_quant_methods(self) -> Sequence[QuantBackend | WeightFormat]:
        """Backends for linear layers, and the weight formats that checkpoints may hold."""

    @hookspec
    def core_moe_runners(self) -> Sequence[MoEBackend]:
        """Backends for mixture-of-experts layers."""

    @hookspec
    def core_attention_backends(self) -> Sequence[AttentionBackend | KVLayout]:
        """Backends for attention, and the cache layouts that they read."""

    @hookspec
    def core_speculative_workers(self) -> Sequence[SpeculativeBackend]:
        """Algorithms for speculative decoding."""
