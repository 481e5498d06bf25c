"""What one site of a model asks of a backend. Shapes are those of one rank.

Every field is a trait that offers are matched against, except those in `PARAMETERS`. A field's default is
its neutral value: the only one that an offer accepts by leaving the trait out.

The exported literals never gain a value, because plugins offer `get_args(Routing)` and the like.
"""

from typing import ClassVar, Literal

from msgspec import Struct

Kind = Literal["quant", "moe", "attention", "speculative"]
Role = Literal["target", "draft"]
Phase = Literal["prefill", "decode", "verify"]

Routing = Literal["softmax", "softmax_renormalized", "sigmoid_biased"]
"""How logits become weights.

- `softmax`: the top k of the softmax, as they are. A group's merit is its best score.
- `softmax_renormalized`: the same, scaled to sum to 1.
- `sigmoid_biased`: the top k of sigmoid plus bias, weighted by the sigmoid alone and scaled to sum to 1.
  A group's merit is the sum of its two best biased scores.
"""
Variant = Literal["gqa", "mla", "sparse_mla"]
DraftKind = Literal["none", "mtp", "eagle", "eagle3"]
"""`mtp` is the multi-token prediction layer in the target's own checkpoint."""

CPU = "cpu"
GPUS = frozenset({"sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm120"})
GPUS_WITHOUT_FP8 = frozenset({"sm80", "sm86"})
"""They have no FP8 instructions, and Triton has no e4m3 type on them."""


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


class MoENeed(Need, frozen=True, kw_only=True):
    KIND = "moe"
    PARAMETERS = frozenset({"routed_scale"})

    weight_format: str
    hidden: int
    intermediate: int
    experts: int
    """Over all ranks."""
    top_k: int
    routing: Routing
    groups: int = 1
    """Experts form this many consecutive groups, and a token chooses only within its `kept_groups` best."""
    kept_groups: int = 1
    routed_scale: float = 1.0
    """Multiplies the final weights."""
    activation: str = "silu"
    ep_size: int = 1

    @property
    def local_experts(self) -> int:
        return self.experts // self.ep_size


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
    variant: Variant = "gqa"
    window: int = 0
    """How many positions a query sees, its own included; 0 for all."""
    soft_cap: float = 0.0
    mask: Literal["chain", "tree"] = "chain"
    latent_dim: int = 0
    """MLA, which has one KV head: the width of the cached latent."""
    rope_dim: int = 0
    """MLA: the rotary part of `head_dim`."""
    value_dim: int = 0
    index_topk: int = 0
    """Sparse MLA: how many positions a query attends to, and the shape of the indexer that picks them."""
    index_heads: int = 0
    index_dim: int = 0

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group_size

    def require_uniform_dtype(self) -> list[str]:
        """A `check` for offers whose kernels read an 8-bit cache, or one in the queries' dtype."""
        mixed = f"cannot run {self.dtype} queries on a {self.kv_dtype} cache"
        return [] if self.kv_dtype == self.dtype or self.kv_dtype.startswith("fp8") else [mixed]


class SpeculativeNeed(Need, frozen=True, kw_only=True):
    KIND = "speculative"

    algorithm: str
    """In capitals."""
    draft_kind: DraftKind
    steps: int
    """How far ahead a guess may lie."""
    draft_tokens: int
    """How many the target verifies at once: the guesses, and the token that they follow."""
    top_k: int = 1
    """How many guesses may follow one token. With 1 they form a chain, and otherwise a tree."""
    overlap: bool = False

    @property
    def depth(self) -> int:
        """The most tokens that a cycle yields."""
        return min(self.steps + 1, self.draft_tokens)

    @property
    def width(self) -> int:
        """How many positions a cycle may cache past a request's length, in either model."""
        return max(self.draft_tokens, 0 if self.draft_kind == "none" else self.top_k * (self.depth - 2))
