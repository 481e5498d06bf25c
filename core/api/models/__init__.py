"""The API for model families: what a plugin needs to describe a model to the planner, and to build it in the engine.

Importing this package does not load torch, so a model can be described during planning.
"""

from core.api.models.config import Config, Count, Positive
from core.api.models.decoder import (
    Decoder,
    DecoderLayer,
    FeedForward,
    GatedMLP,
    GroupedAttention,
    Multipliers,
    PreNormModel,
    SelfAttention,
    decoder_layer,
    feed_forward,
)
from core.api.models.description import (
    EXPERT,
    LM_HEAD,
    STREAMS,
    AttentionSite,
    ExpertsSite,
    LinearSite,
    Matrix,
    ModelDescription,
    Parallel,
    Part,
    PlainTensor,
    RecurrentSite,
    Router,
    WeightedSite,
)
from core.api.models.family import DraftFamily, ModelFamily
from core.api.models.layers import Activations, Batch, Builder, Embedding, Group, Replacements, StartsWithLinear
from core.api.models.model import BlockDraftNetwork, Capture, DraftNetwork, Layer, Model, SelectsTokens
from core.api.models.mtp import MTPLayout, MultiTokenPrediction, describe_mtp, mtp_prefix
from core.api.models.pooling import Pooling, PoolingMode
from core.api.models.rope import Rope, Theta, read_rope, scaled_rope
from core.api.models.sites import Frame, Heads, Sites, layer_name, per_layer, read_biased_router, read_sliding_layers
from core.api.models.towers import AudioProcessor, Encoder, ImageProcessor, Modality, MRope, Processed, Tower
from core.errors import CheckpointError, RequestError

__all__ = [
    "EXPERT",
    "LM_HEAD",
    "STREAMS",
    "Activations",
    "AttentionSite",
    "AudioProcessor",
    "Batch",
    "BlockDraftNetwork",
    "Builder",
    "Capture",
    "CheckpointError",
    "Config",
    "Count",
    "Decoder",
    "DecoderLayer",
    "DraftFamily",
    "DraftNetwork",
    "Embedding",
    "Encoder",
    "ExpertsSite",
    "FeedForward",
    "Frame",
    "GatedMLP",
    "Group",
    "GroupedAttention",
    "Heads",
    "ImageProcessor",
    "Layer",
    "LinearSite",
    "MRope",
    "MTPLayout",
    "Matrix",
    "Modality",
    "Model",
    "ModelDescription",
    "ModelFamily",
    "MultiTokenPrediction",
    "Multipliers",
    "Parallel",
    "Part",
    "PlainTensor",
    "Pooling",
    "PoolingMode",
    "Positive",
    "PreNormModel",
    "Processed",
    "RecurrentSite",
    "Replacements",
    "RequestError",
    "Rope",
    "Router",
    "SelectsTokens",
    "SelfAttention",
    "Sites",
    "StartsWithLinear",
    "Theta",
    "Tower",
    "WeightedSite",
    "decoder_layer",
    "describe_mtp",
    "feed_forward",
    "layer_name",
    "mtp_prefix",
    "per_layer",
    "read_biased_router",
    "read_rope",
    "read_sliding_layers",
    "scaled_rope",
]
