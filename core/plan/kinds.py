"""The table of the kinds of backend. Code that treats them all alike reads it, rather than branching on a kind."""

from collections.abc import Mapping
from dataclasses import dataclass

from core.api import (
    AttentionBackend,
    Backend,
    DispatchBackend,
    KVLayout,
    LoRABackend,
    MoEBackend,
    QuantBackend,
    RecurrentBackend,
    SpeculativeBackend,
    WeightFormat,
)
from core.api.needs import AnyKind

_PROBES = "core.engine.worker.startup.probe"
_RULES = "core.testing.conformance.cases.rules"
_CHECKS = "core.testing.conformance.checks"
_TIMING = "core.testing.conformance.timing"
_STEPS = "core.tuning.steps"


@dataclass(frozen=True, slots=True, kw_only=True)
class KindSpec:
    """What core knows of one kind of backend. Code that needs torch is named as `module:attribute`."""

    title: str
    """The kind's heading in the manual."""
    backend: type[Backend]
    """The class of its declarations, whose `NEED` is the class of its needs."""
    hook: str
    storage: tuple[type[WeightFormat | KVLayout], ...] = ()
    """What else its hook may declare."""
    pin: str
    """The flag that selects a backend of this kind."""
    is_kernel: bool = True
    """Whether its factory makes a layer's kernel, which can be checked alone, rather than a part of a whole engine."""
    in_prefill_graphs: bool = False
    """Whether piecewise CUDA graphs capture its kernels. Other kernels run between the pieces."""
    gathers_tokens: bool = False
    """Whether its kernels see the tokens of all DP-attention groups at once."""
    probe: str | None
    """Its `KindProbe`, for start-up. With None, start-up only imports the factory."""
    rules: str
    """Its `CaseRules`, by which `core verify` makes cases from an offer."""
    checks: str
    """The function that yields the checks of one such case."""
    workloads: str
    """The function that yields what `core verify --bench` times for a case."""
    timed_steps: str | None = None
    """The function that yields the steps on which `core tune` compares backends. With None, priorities decide."""


_SPECS = (
    KindSpec(
        title="Attention",
        backend=AttentionBackend,
        hook="core_attention_backends",
        storage=(KVLayout,),
        pin="--attention-backend",
        probe=f"{_PROBES}:ATTENTION",
        rules=f"{_RULES}:ATTENTION",
        checks=f"{_CHECKS}.attention:attention_checks",
        workloads=f"{_TIMING}:attention_workloads",
        timed_steps=f"{_STEPS}:attention_steps",
    ),
    KindSpec(
        title="Recurrent layers",
        backend=RecurrentBackend,
        hook="core_recurrent_backends",
        pin="--linear-attn-backend",
        probe=f"{_PROBES}:RECURRENT",
        rules=f"{_RULES}:RECURRENT",
        checks=f"{_CHECKS}.recurrent:recurrent_checks",
        workloads=f"{_TIMING}:recurrent_workloads",
        timed_steps=f"{_STEPS}:recurrent_steps",
    ),
    KindSpec(
        title="MoE runners",
        backend=MoEBackend,
        hook="core_moe_runners",
        pin="--moe-runner-backend",
        in_prefill_graphs=True,
        gathers_tokens=True,
        probe=f"{_PROBES}:MATRICES",
        rules=f"{_RULES}:MOE",
        checks=f"{_CHECKS}.matrices:matrix_checks",
        workloads=f"{_TIMING}:matrix_workloads",
        timed_steps=f"{_STEPS}:matrix_steps",
    ),
    KindSpec(
        title="All-to-all dispatchers",
        backend=DispatchBackend,
        hook="core_moe_dispatchers",
        pin="--moe-a2a-backend",
        in_prefill_graphs=True,
        probe=f"{_PROBES}:DISPATCH",
        rules=f"{_RULES}:DISPATCH",
        checks=f"{_CHECKS}.dispatch:dispatch_checks",
        workloads=f"{_TIMING}:dispatch_workloads",
    ),
    KindSpec(
        title="Linear layers",
        backend=QuantBackend,
        hook="core_quant_methods",
        storage=(WeightFormat,),
        pin="--gemm-backend",
        in_prefill_graphs=True,
        probe=f"{_PROBES}:MATRICES",
        rules=f"{_RULES}:LINEAR",
        checks=f"{_CHECKS}.matrices:matrix_checks",
        workloads=f"{_TIMING}:matrix_workloads",
        timed_steps=f"{_STEPS}:matrix_steps",
    ),
    KindSpec(
        title="LoRA adapters",
        backend=LoRABackend,
        hook="core_lora_backends",
        pin="--lora-backend",
        in_prefill_graphs=True,
        probe=f"{_PROBES}:LORA",
        rules=f"{_RULES}:LORA",
        checks=f"{_CHECKS}.lora:lora_checks",
        workloads=f"{_TIMING}:lora_workloads",
    ),
    KindSpec(
        title="Speculative workers",
        backend=SpeculativeBackend,
        hook="core_speculative_workers",
        pin="--speculative-algorithm",
        is_kernel=False,
        probe=None,  # A worker cannot be made without its draft model.
        rules=f"{_RULES}:SPECULATIVE",
        checks=f"{_CHECKS}.workers:worker_checks",
        workloads=f"{_TIMING}:worker_workloads",
    ),
)
KINDS: Mapping[AnyKind, KindSpec] = {each.backend.NEED.KIND: each for each in _SPECS}
"""Every kind of backend by name, in the order in which reports list them."""
