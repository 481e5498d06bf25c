"""The plugin API: everything that a backend needs to declare itself and to implement its kernels.

A plugin may import these names, `core.api.models` and the Triton helpers in `core.api.kernels`, and nothing else from
core. Importing this package loads neither torch nor any kernel library, so a declaration can be read during planning.
"""

from core.api.attention import (
    AttentionBatch,
    AttentionKernel,
    GQACache,
    HostBatch,
    KVBuffer,
    KVCache,
    KVScales,
    LatentKVCache,
    LatentTransform,
    LayerParameters,
    MLACache,
    MLAKernel,
    PagedKVCache,
    PlannedKernel,
    QKTransform,
)
from core.api.block_sparse import BlockSparseCache, BlockSparseKernel
from core.api.chat_format import ChatFormat, ChatFormatKind
from core.api.compressed import (
    CompressedBatch,
    CompressedKernel,
    CompressedQueries,
    CompressedTransform,
    Compressor,
    EntryCache,
    WindowCache,
)
from core.api.compressed_tensors import compressed_tensors_scheme
from core.api.context import BuildContext, ExpertGroup
from core.api.declarations import (
    AttentionBackend,
    Backend,
    DispatchBackend,
    Flag,
    KnownDefect,
    LoRABackend,
    MoEBackend,
    QuantBackend,
    RecurrentBackend,
    SpeculativeBackend,
)
from core.api.dispatch import Dispatched, Dispatcher
from core.api.hardware import GPUProfile
from core.api.hooks import hookimpl
from core.api.linear import LinearKernel, QuantizedInput, Weights
from core.api.lora import LoRABatch, LoRAKernel, LoRAWeights
from core.api.moe import ExpertWeights, MoEKernel
from core.api.needs import (
    CPU,
    GPUS,
    GPUS_WITHOUT_FP8,
    AttentionNeed,
    DispatchNeed,
    DraftKind,
    IndexRope,
    Kind,
    LinearNeed,
    LoRANeed,
    MoENeed,
    Need,
    Phase,
    RecurrentNeed,
    Role,
    RopeMode,
    Routing,
    SpeculativeNeed,
    Variant,
)
from core.api.offers import (
    ANY,
    ActivationQuant,
    Between,
    GraphSupport,
    InputFormat,
    Mismatch,
    MultipleOf,
    Offer,
    OneOf,
    Packing,
)
from core.api.recurrent import (
    SNAPSHOT_INTERVAL,
    RecurrentBatch,
    RecurrentInputs,
    RecurrentKernel,
    RecurrentState,
    RecurrentWeights,
)
from core.api.requirements import Library, Tool
from core.api.sparse import IndexQueries, SparseMLACache, SparseMLAKernel, SparseTransform, picks_width
from core.api.speculative import (
    BlockDraftModel,
    DecodeBatch,
    DraftModel,
    DraftTokens,
    PrefillBatch,
    SpeculativeWorker,
    VerifyResult,
)
from core.api.storage import (
    E4M3,
    E8M0,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    LATENT,
    MXFP4,
    MXFP8,
    NVFP4,
    NVFP4_A16,
    PAGED,
    UNQUANTIZED,
    KVLayout,
    TensorSpec,
    WeightFormat,
    dtype_bytes,
    torch_dtype,
)
from core.api.transport import TransferBackend, Transport, receive_into
from core.api.tuning import Choose

API_VERSION = 2
"""The version of `core.api`. It increases when a trait gains values that `ANY` should cover.

A plugin's module states the version that it was written for as a literal `CORE_API_VERSION`, which defaults to 1. Core
also runs plugins written for earlier versions, and skips a plugin written for a later one.
"""

Chunks = PrefillBatch
"""The name of `PrefillBatch` in release 0.1.0, kept as an alias."""
Guesses = DraftTokens
"""The name of `DraftTokens` in release 0.1.0, kept as an alias."""
Requests = DecodeBatch
"""The name of `DecodeBatch` in release 0.1.0, kept as an alias."""
Verified = VerifyResult
"""The name of `VerifyResult` in release 0.1.0, kept as an alias."""

__all__ = [
    "ANY",
    "API_VERSION",
    "CPU",
    "E4M3",
    "E8M0",
    "FP8_BLOCK",
    "FP8_CHANNEL",
    "FP8_TENSOR",
    "FP8_TENSOR_STATIC",
    "GPUS",
    "GPUS_WITHOUT_FP8",
    "LATENT",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "NVFP4_A16",
    "PAGED",
    "SNAPSHOT_INTERVAL",
    "UNQUANTIZED",
    "ActivationQuant",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionKernel",
    "AttentionNeed",
    "Backend",
    "Between",
    "BlockDraftModel",
    "BlockSparseCache",
    "BlockSparseKernel",
    "BuildContext",
    "ChatFormat",
    "ChatFormatKind",
    "Choose",
    "Chunks",
    "CompressedBatch",
    "CompressedKernel",
    "CompressedQueries",
    "CompressedTransform",
    "Compressor",
    "DecodeBatch",
    "DispatchBackend",
    "DispatchNeed",
    "Dispatched",
    "Dispatcher",
    "DraftKind",
    "DraftModel",
    "DraftTokens",
    "EntryCache",
    "ExpertGroup",
    "ExpertWeights",
    "Flag",
    "GPUProfile",
    "GQACache",
    "GraphSupport",
    "Guesses",
    "HostBatch",
    "IndexQueries",
    "IndexRope",
    "InputFormat",
    "KVBuffer",
    "KVCache",
    "KVLayout",
    "KVScales",
    "Kind",
    "KnownDefect",
    "LatentKVCache",
    "LatentTransform",
    "LayerParameters",
    "Library",
    "LinearKernel",
    "LinearNeed",
    "LoRABackend",
    "LoRABatch",
    "LoRAKernel",
    "LoRANeed",
    "LoRAWeights",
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
    "Packing",
    "PagedKVCache",
    "Phase",
    "PlannedKernel",
    "PrefillBatch",
    "QKTransform",
    "QuantBackend",
    "QuantizedInput",
    "RecurrentBackend",
    "RecurrentBatch",
    "RecurrentInputs",
    "RecurrentKernel",
    "RecurrentNeed",
    "RecurrentState",
    "RecurrentWeights",
    "Requests",
    "Role",
    "RopeMode",
    "Routing",
    "SparseMLACache",
    "SparseMLAKernel",
    "SparseTransform",
    "SpeculativeBackend",
    "SpeculativeNeed",
    "SpeculativeWorker",
    "TensorSpec",
    "Tool",
    "TransferBackend",
    "Transport",
    "Variant",
    "Verified",
    "VerifyResult",
    "WeightFormat",
    "Weights",
    "WindowCache",
    "compressed_tensors_scheme",
    "dtype_bytes",
    "hookimpl",
    "picks_width",
    "receive_into",
    "torch_dtype",
]
