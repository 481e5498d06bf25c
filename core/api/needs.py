"""What one site of a model asks of a backend. Shapes are those of one rank.

Every field is a trait that offers are matched against, except those in `PARAMETERS`. A field's default is
its neutral value: the only one that an offer accepts by leaving the trait out.
"""

from typing import ClassVar, Literal

from msgspec import Struct

Kind = Literal["quant", "moe", "attention", "speculative"]
Role = Literal["target", "draft"]
Phase = Literal["prefill", "decode", "verify"]

CPU = "cpu"
GPUS = frozenset({"sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm120"})


class Need(Struct, frozen=True, kw_only=True, tag=True):
    KIND: ClassVar[Kind]
    PARAMETERS: ClassVar[frozenset[str]] = frozenset()
    """Values that every backend of the kind must honour, so that offers do not list them."""

    device: str
    """`cpu`, or an exact GPU architecture such as `sm90`."""
    dtype: str
    """Of the activations, by torch's name."""


class LinearNeed(Need, frozen=True, kw_only=True):
    KIND = "quant"

    weight_format: str
    rows: int
    """Output features, after any join."""
    columns: int
    bias: bool = False
    activation_quant: str = "none"


class MoENeed(Need, frozen=True, kw_only=True):
    KIND = "moe"
    PARAMETERS = frozenset({"routed_scale"})

    weight_format: str
    hidden: int
    intermediate: int
    experts: int
    """Over all ranks."""
    top_k: int
    routing: Literal["softmax", "softmax_renormalized", "sigmoid_biased"]
    groups: int = 1
    kept_groups: int = 1
    routed_scale: float = 1.0
    activation: str = "silu"
    activation_quant: str = "none"
    ep_size: int = 1
    folded_shared_experts: int = 0


class AttentionNeed(Need, frozen=True, kw_only=True):
    KIND = "attention"
    PARAMETERS = frozenset({"scale"})

    phase: Phase
    kv_heads: int
    group_size: int
    """Query heads for each KV head."""
    head_dim: int
    scale: float
    kv_dtype: str
    kv_layout: str
    page_size: int
    variant: Literal["gqa", "mla", "sparse_mla"] = "gqa"
    window: int = 0
    """How many positions a query sees, its own included; 0 for all."""
    soft_cap: float = 0.0
    shared_kv: bool = False
    mask: Literal["chain", "tree"] = "chain"
    latent_dim: int = 0
    """MLA: the width of the cached latent. `rope_dim` of `head_dim` is rotary; values are `value_dim` wide."""
    rope_dim: int = 0
    value_dim: int = 0
    index_topk: int = 0

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group_size

    def require_uniform_dtype(self) -> list[str]:
        """A `check` for offers whose kernels read the cache in the queries' dtype."""
        mixed = f"cannot run {self.dtype} queries on a {self.kv_dtype} cache"
        return [] if self.kv_dtype == self.dtype else [mixed]


class SpeculativeNeed(Need, frozen=True, kw_only=True):
    KIND = "speculative"

    algorithm: str
    draft_kind: str
    steps: int
    draft_tokens: int
    top_k: int = 1
    overlap: bool = False
