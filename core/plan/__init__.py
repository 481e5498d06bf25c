"""The frozen `Plan`: every choice that `core.planning` makes, and all that the engine is told. It is data only."""

from core.plan.bindings import ALL_TOKENS, AnyNeed, Binding, Tuned
from core.plan.disaggregation import DisaggregationPlan
from core.plan.kinds import KINDS, KindSpec
from core.plan.lora import AdaptedModule, Adapter, LoRAPlan
from core.plan.memory import HostPlan, KVCost, KVPlan, MemoryPlan, SlidingPlan, StatePlan
from core.plan.parallel import Layout, NodePlan, StagePlan
from core.plan.plan import Plan, SpeculationPlan, most_graphed_tokens, most_verified_tokens
from core.plan.stages import stage_bindings, stage_model, stage_models
from core.plan.weights import DraftPlan, FormatPlan, Source, WeightsPlan

__all__ = [
    "ALL_TOKENS",
    "KINDS",
    "AdaptedModule",
    "Adapter",
    "AnyNeed",
    "Binding",
    "DisaggregationPlan",
    "DraftPlan",
    "FormatPlan",
    "HostPlan",
    "KVCost",
    "KVPlan",
    "KindSpec",
    "Layout",
    "LoRAPlan",
    "MemoryPlan",
    "NodePlan",
    "Plan",
    "SlidingPlan",
    "Source",
    "SpeculationPlan",
    "StagePlan",
    "StatePlan",
    "Tuned",
    "WeightsPlan",
    "most_graphed_tokens",
    "most_verified_tokens",
    "stage_bindings",
    "stage_model",
    "stage_models",
]
