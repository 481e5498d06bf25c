"""A model as pure data: every site that needs a backend, and every tensor that must be on disk."""

from collections.abc import Container
from typing import Any, Literal

from msgspec import Struct

from core.api import DraftKind, Routing, Variant

EXPERT = "{expert}"
"""Stands for an expert's number in a module's name."""
LM_HEAD = "lm_head"
"""The name of the site that turns hidden states into logits."""
Parallel = Literal["column", "row"]
"""How tensor parallelism shards a linear layer, in Megatron's terms.

Column-parallel shards its output features. Row-parallel shards its input features, and the ranks' results are summed.
"""
Modality = Literal["image", "audio"]


class PlainTensor(Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str | None = None
    """In memory; None is the activations'."""
    sharded: bool = False
    """Whether tensor parallelism shards its first axis."""
    starts: tuple[int, ...] = ()
    """As in `Part`."""

    @property
    def cut(self) -> bool:
        """The former name of `sharded`."""
        return self.sharded


class Part(Struct, frozen=True):
    """One on-disk module of a joined matrix."""

    name: str
    rows: int
    heads: int = 0
    """If not 0, a cut makes no more pieces than this, and neighbouring ranks hold the same one."""
    folds: int = 1
    """The module holds this many matrices, one below the other, and each is cut by itself."""
    starts: tuple[int, ...] = ()
    """Once it is cut, `rows` is one rank's share, and this says where on disk each rank's begins."""

    def module(self, expert: int) -> str:
        return self.name.replace(EXPERT, str(expert))


class Matrix(Struct, frozen=True, kw_only=True):
    parts: tuple[Part, ...]
    """Joined along the rows, in this order."""
    columns: int
    experts: int = 0
    """If not 0, the matrix comes this many times, along a new first axis."""
    parallel: Parallel | None = None
    """None if every rank holds it whole."""
    column_starts: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def stacked_on_disk(self) -> bool:
        return self.experts > 0 and EXPERT not in self.parts[0].name

    @property
    def cut(self) -> Literal["rows", "columns"] | None:
        """The former form of `parallel`: the sharded axis of the `[output features, input features]` weight."""
        return None if self.parallel is None else "rows" if self.parallel == "column" else "columns"


class LinearSite(Struct, frozen=True, kw_only=True):
    name: str
    layer: int | None
    matrix: Matrix
    bias: bool = False
    expanded: bool = False
    """The model takes the matrix itself, dequantized once, so no backend runs it."""
    plain: bool = False
    """Exporters leave it unquantized, and DeepSeek's config does not trouble to say so."""

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


class Router(Struct, frozen=True, kw_only=True):
    """Tensor names, and the fields of `MoENeed` that say how experts are chosen."""

    weight: str
    bias: str | None = None
    top_k: int
    routing: Routing
    groups: int = 1
    kept_groups: int = 1
    routed_scale: float = 1.0


class ExpertsSite(Struct, frozen=True, kw_only=True):
    name: str
    layer: int
    router: Router
    gate_up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.gate_up, self.down


class AttentionSite(Struct, frozen=True, kw_only=True):
    """Its fields mean what they do in `AttentionNeed`."""

    name: str
    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    variant: Variant = "gqa"
    window: int = 0
    latent_dim: int = 0
    rope_dim: int = 0
    value_dim: int = 0
    index_topk: int = 0
    index_heads: int = 0
    index_dim: int = 0
    kv_source: str | None = None
    """The earlier site whose cache it reads. It then has no keys, values or storage of its own."""


class Tower(Struct, frozen=True, kw_only=True):
    """An encoder of images or audio. It is a module of transformers', so it has no sites."""

    kind: Modality
    prefix: str
    """Of its tensors on disk."""
    published_parameters: int
    """Assumed where there are no headers."""
    libraries: tuple[str, ...]
    tokens: int
    """One input takes this many positions, which hold `token`, between the other two."""
    token: int
    opening_token: int
    closing_token: int


WeightedSite = LinearSite | ExpertsSite


class ModelDescription(Struct, frozen=True, kw_only=True):
    architecture: str
    factory: str
    """`module:attribute` of the function that makes the torch model from `(config, builder)`."""
    config: dict[str, Any]
    hidden_size: int
    vocab_size: int
    max_context: int
    linears: tuple[LinearSite, ...]
    experts: tuple[ExpertsSite, ...]
    attentions: tuple[AttentionSite, ...]
    tensors: dict[str, PlainTensor]
    """Embeddings, norms and whatever else no backend holds."""
    unused_prefixes: tuple[str, ...]
    """Of tensors that the files may hold for another purpose, such as a draft layer."""
    towers: tuple[Tower, ...] = ()
    overflows_float16: bool = False
    draft_kind: DraftKind = "none"
    """A draft's factory also takes the target's torch model."""
    aux_hidden_state_layers: tuple[int, ...] = ()
    """A draft reads the residual stream as it enters these layers of the target, or else the final hidden state."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The former name of `aux_hidden_state_layers`."""
        return self.aux_hidden_state_layers

    @property
    def weighted_sites(self) -> tuple[WeightedSite, ...]:
        return *self.linears, *self.experts

    def storing(self, sites: Container[str]) -> list[str]:
        """Those of these attention sites that have a cache of their own."""
        return [site.name for site in self.attentions if site.name in sites and not site.kv_source]
