"""What a plugin may import: these names, and `core.api.kernels`. Importing it loads no torch and no kernel library."""

from core.api.attention import (
    AttentionBatch,
    AttentionKernel,
    GQACache,
    HostBatch,
    KVCache,
    LatentKVCache,
    LatentTransform,
    MLACache,
    MLAKernel,
    PagedKVCache,
    PlannedKernel,
    QKTransform,
)
from core.api.context import BuildContext
from core.api.declarations import (
    AttentionBackend,
    Backend,
    Flag,
    KnownDefect,
    MoEBackend,
    QuantBackend,
    SpeculativeBackend,
)
from core.api.hooks import hookimpl
from core.api.linear import LinearKernel, Weights
from core.api.moe import ExpertWeights, MoEKernel
from core.api.needs import (
    CPU,
    GPUS,
    GPUS_WITHOUT_FP8,
    AttentionNeed,
    DraftKind,
    Kind,
    LinearNeed,
    MoENeed,
    Need,
    Phase,
    Role,
    Routing,
    SpeculativeNeed,
    Variant,
)
from core.api.offers import ANY, ActivationQuant, Between, GraphSupport, Mismatch, MultipleOf, Offer, OneOf
from core.api.requirements import Library, Tool
from core.api.sparse import IndexQueries, SparseMLACache, SparseMLAKernel, SparseTransform
from core.api.speculative import DecodeBatch, DraftModel, DraftTokens, PrefillBatch, SpeculativeWorker, VerifyResult
from core.api.storage import (
    E4M3,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    LATENT,
    NVFP4,
    PAGED,
    UNQUANTIZED,
    KVLayout,
    TensorSpec,
    WeightFormat,
    dtype_bytes,
    torch_dtype,
)
from core.api.tuning import Choose

API_VERSION = 1
"""It rises when a trait gains values that `ANY` should cover. A plugin's module says which it is for, as a literal
`CORE_API_VERSION`; one that does not is taken to be for version 1. Core runs plugins of earlier versions too, and skips
a plugin that is for a later one.
"""

# The names that these classes had in release 0.1.0.
Chunks = PrefillBatch
Guesses = DraftTokens
Requests = DecodeBatch
Verified = VerifyResult

__all__ = [
    "ANY",
    "API_VERSION",
    "CPU",
    "E4M3",
    "FP8_BLOCK",
    "FP8_CHANNEL",
    "FP8_TENSOR",
    "FP8_TENSOR_STATIC",
    "GPUS",
    "GPUS_WITHOUT_FP8",
    "LATENT",
    "NVFP4",
    "PAGED",
    "UNQUANTIZED",
    "ActivationQuant",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionKernel",
    "AttentionNeed",
    "Backend",
    "Between",
    "BuildContext",
    "Choose",
    "Chunks",
    "DecodeBatch",
    "DraftKind",
    "DraftModel",
    "DraftTokens",
    "ExpertWeights",
    "Flag",
    "GQACache",
    "GraphSupport",
    "Guesses",
    "HostBatch",
    "IndexQueries",
    "KVCache",
    "KVLayout",
    "Kind",
    "KnownDefect",
    "LatentKVCache",
    "LatentTransform",
    "Library",
    "LinearKernel",
    "LinearNeed",
    "MLACache",
    "MLAKernel",
    "Mismatch",
    "MoEBackend",
    "MoEKernel",
    "MoENeed",
    "MultipleOf",
    "Need",
    "Offer",
    "OneOf",
    "PagedKVCache",
    "Phase",
    "PlannedKernel",
    "PrefillBatch",
    "QKTransform",
    "QuantBackend",
    "Requests",
    "Role",
    "Routing",
    "SparseMLACache",
    "SparseMLAKernel",
    "SparseTransform",
    "SpeculativeBackend",
    "SpeculativeNeed",
    "SpeculativeWorker",
    "TensorSpec",
    "Tool",
    "Variant",
    "Verified",
    "VerifyResult",
    "WeightFormat",
    "Weights",
    "dtype_bytes",
    "hookimpl",
    "torch_dtype",
]
