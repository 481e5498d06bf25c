"""Everything that a plugin may import. Importing it loads neither torch nor a kernel library."""

from core.api.attention import AttentionBatch, AttentionKernel, HostBatch, KVCache, MLAKernel, PagedKVCache, QKTransform
from core.api.context import BuildContext
from core.api.declarations import (
    AttentionBackend,
    Backend,
    Flag,
    KnownDefect,
    Library,
    MoEBackend,
    QuantBackend,
    SpeculativeBackend,
    Tool,
)
from core.api.hooks import hookimpl
from core.api.linear import LinearKernel, Weights
from core.api.moe import ExpertWeights, MoEKernel
from core.api.needs import CPU, GPUS, AttentionNeed, Kind, LinearNeed, MoENeed, Need, Phase, Role, SpeculativeNeed
from core.api.offers import ANY, Between, GraphSupport, Mismatch, MultipleOf, Offer, OneOf
from core.api.speculative import Draft, ModelHandle, SpeculativeHandles, SpeculativeWorker
from core.api.storage import PAGED, UNQUANTIZED, KVLayout, TensorSpec, WeightFormat, dtype_bytes

API_VERSION = 1

__all__ = [
    "ANY",
    "API_VERSION",
    "CPU",
    "GPUS",
    "PAGED",
    "UNQUANTIZED",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionKernel",
    "AttentionNeed",
    "Backend",
    "Between",
    "BuildContext",
    "Draft",
    "ExpertWeights",
    "Flag",
    "GraphSupport",
    "HostBatch",
    "KVCache",
    "KVLayout",
    "Kind",
    "KnownDefect",
    "Library",
    "LinearKernel",
    "LinearNeed",
    "MLAKernel",
    "Mismatch",
    "MoEBackend",
    "MoEKernel",
    "MoENeed",
    "ModelHandle",
    "MultipleOf",
    "Need",
    "Offer",
    "OneOf",
    "PagedKVCache",
    "Phase",
    "QKTransform",
    "QuantBackend",
    "Role",
    "SpeculativeBackend",
    "SpeculativeHandles",
    "SpeculativeNeed",
    "SpeculativeWorker",
    "TensorSpec",
    "Tool",
    "WeightFormat",
    "Weights",
    "dtype_bytes",
    "hookimpl",
]
