"""The plugin hooks. Core calls them once at start-up, on each module in the entry-point group `core.plugins`."""

from collections.abc import Sequence
from typing import Protocol

import pluggy

from core.api.chat_format import ChatFormat
from core.api.declarations import (
    AttentionBackend,
    DispatchBackend,
    LoRABackend,
    MoEBackend,
    QuantBackend,
    RecurrentBackend,
    SpeculativeBackend,
)
from core.api.hardware import GPUProfile
from core.api.models import DraftFamily, ModelFamily
from core.api.storage import KVLayout, WeightFormat
from core.api.transport import TransferBackend

PROJECT = "core"
"""The pluggy project name."""
hookspec = pluggy.HookspecMarker(PROJECT)
"""The decorator that marks core's hook specifications. Plugins use `hookimpl` instead."""
hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator that marks a plugin's function as a hook. The function must be named after a method of `Hooks`."""


class Hooks(Protocol):
    """The hooks that a plugin can implement, as module-level functions decorated with `hookimpl`. All are optional."""

    @hookspec
    def core_quant_methods(self) -> Sequence[QuantBackend | WeightFormat]:
        """Return the plugin's backends for linear layers, and the checkpoint weight formats that it adds."""

    @hookspec
    def core_moe_runners(self) -> Sequence[MoEBackend]:
        """Return the plugin's backends for mixture-of-experts layers."""

    @hookspec
    def core_attention_backends(self) -> Sequence[AttentionBackend | KVLayout]:
        """Return the plugin's attention backends, and the KV cache layouts that it adds."""

    @hookspec
    def core_recurrent_backends(self) -> Sequence[RecurrentBackend]:
        """Return the plugin's backends for recurrent layers: Gated DeltaNet and Mamba-2."""

    @hookspec
    def core_moe_dispatchers(self) -> Sequence[DispatchBackend]:
        """Return the plugin's all-to-all backends, which send tokens to the ranks of their experts and back."""

    @hookspec
    def core_lora_backends(self) -> Sequence[LoRABackend]:
        """Return the plugin's backends for LoRA adapters."""

    @hookspec
    def core_chat_formats(self) -> Sequence[ChatFormat]:
        """Return the plugin's tool-call and reasoning formats."""

    @hookspec
    def core_speculative_workers(self) -> Sequence[SpeculativeBackend]:
        """Return the plugin's speculative decoding algorithms."""

    @hookspec
    def core_transfer_backends(self) -> Sequence[TransferBackend]:
        """Return the plugin's ways to move KV from a prefill worker to a decode worker."""

    @hookspec
    def core_model_families(self) -> Sequence[ModelFamily]:
        """Return the plugin's families of models."""

    @hookspec
    def core_draft_families(self) -> Sequence[DraftFamily]:
        """Return the plugin's families of draft models for speculative decoding."""

    @hookspec
    def core_gpu_profiles(self) -> Sequence[GPUProfile]:
        """Return the kinds of GPU that the plugin adds to `core plan --gpu`."""
