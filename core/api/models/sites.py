"""Helpers with which every family describes its decoder: attention, MLPs, experts, norms and the vocabulary."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from core.api.models.config import Config, Count, Positive
from core.api.models.description import (
    EXPERT,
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
)
from core.errors import CheckpointError


def layer_name(layer: int) -> str:
    """Return the usual prefix of a decoder layer's module names, such as `model.layers.3`."""
    return f"model.layers.{layer}"


def per_layer(config: Config, key: str, kind: Any, default: list[Any]) -> list[Any]:
    """Read a config field that is one value or a list by layer. A list may be too long, if layers were dropped."""
    value = config.get(key, kind | list[kind], default)
    if not isinstance(value, list):
        return [value] * len(default)
    if len(value) < len(default):
        raise config.error(key, f"has {len(value)} entries for {len(default)} layers")
    return value[: len(default)]


def read_sliding_layers(config: Config, default: list[bool]) -> list[bool]:
    """Read from the config's `layer_types` whether each layer uses sliding-window attention."""
    kinds = ["sliding_attention" if slides else "full_attention" for slides in default]
    kinds = per_layer(config, "layer_types", Literal["full_attention", "sliding_attention"], kinds)
    return [kind == "sliding_attention" for kind in kinds]


def read_biased_router(config: Config, name: str, experts: int, dtype: str | None = None) -> Router:
    """Read a router like DeepSeek-V3's, with sigmoid scores, a bias and optional groups. `name` is its module."""
    config.require_value("norm_topk_prob", True)
    groups, kept = (config.get(key, Count, 1) for key in ("n_group", "topk_group"))
    if experts % groups or groups == experts:
        raise config.error("n_group", f"is {groups}, which does not divide {experts} experts into usable groups")
    if kept > groups:
        raise config.error("topk_group", f"is {kept}, of {groups} groups")
    return Router(
        weight=f"{name}.weight",
        bias=f"{name}.e_score_correction_bias",
        top_k=config.require("num_experts_per_tok", Count),
        routing="sigmoid_biased",
        groups=groups,
        kept_groups=kept,
        routed_scale=config.get("routed_scaling_factor", Positive, 1.0),
        dtype=dtype,
    )


@dataclass(frozen=True, slots=True)
class Heads:
    """The numbers of query and KV heads of grouped-query attention, and the size of a head."""

    queries: int
    keys: int
    dim: int

    def check(self, config: Config) -> None:
        """Raise the config's error if these are not valid sizes for grouped-query attention with RoPE."""
        if self.queries % self.keys:
            raise config.error("num_key_value_heads", f"is {self.keys}, which does not divide {self.queries} heads")
        if self.dim % 2 or not self.dim:
            raise config.error("head_dim", f"is {self.dim}; rotary embeddings need a positive, even size")

    def sharded(self, ranks: int) -> "Heads":
        """Return the heads that each of `builder.group.size` ranks holds. With too few KV heads, ranks repeat them.

        The output of the site's QKV projection is this rank's query heads, then its key heads, then its value heads.
        """
        return Heads(self.queries // ranks, max(self.keys // ranks, 1), self.dim)

    def site(
        self,
        name: str,
        layer: int,
        scale: float,
        window: int,
        kv_source: str | None = None,
        rotary_dim: int | None = None,
    ) -> AttentionSite:
        """Return an attention site with these heads. A `window` of 0 means full attention.

        RoPE covers the first `rotary_dim` values of a head, or by default all. With 0, core applies no RoPE.
        """
        partial = 0 if rotary_dim is None or rotary_dim == self.dim else rotary_dim
        return AttentionSite(
            name=name,
            layer=layer,
            heads=self.queries,
            kv_heads=self.keys,
            head_dim=self.dim,
            scale=scale,
            window=window,
            kv_source=kv_source,
            rope="partial" if partial else "none" if rotary_dim == 0 else "full",
            rotary_dim=partial,
        )


@dataclass(frozen=True, slots=True)
class Frame:
    """A decoder's overall sizes: its hidden size, its number of layers and its vocabulary size."""

    hidden: int
    layers: int
    vocabulary: int


def _read_frame(config: Config) -> Frame:
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.error("hidden_act", f"is {activation!r}; only silu is supported")
    return Frame(*(config.require(key, Count) for key in ("hidden_size", "num_hidden_layers", "vocab_size")))


class Sites:
    """Collects a decoder's sites. Their names are the ones that `Decoder` builds from.

    Without a `frame`, the sizes are read from Llama's config keys, and any activation but SiLU is refused.
    """

    def __init__(self, config: Config, frame: Frame | None = None) -> None:
        frame = frame or _read_frame(config)
        self._config = config
        self._vocabulary = frame.vocabulary
        self.hidden: int = frame.hidden
        """The hidden size."""
        self.layers: range = range(frame.layers)
        """The numbers of the decoder layers."""
        self.attentions: list[AttentionSite] = []
        self.recurrents: list[RecurrentSite] = []
        self._linears: list[LinearSite] = []
        self._experts: list[ExpertsSite] = []
        self.tensors: dict[str, PlainTensor] = {}

    def norm(self, name: str, width: int, dtype: str | None = None) -> None:
        """Add an RMS norm's weight, the tensor `name.weight`."""
        self.tensors[f"{name}.weight"] = PlainTensor((width,), dtype)

    def layer_norm(self, name: str, width: int) -> None:
        """Add a LayerNorm's weight and bias, in float32."""
        self.tensors |= {f"{name}.{suffix}": PlainTensor((width,), "float32") for suffix in ("weight", "bias")}

    def linear(
        self,
        layer: int | None,
        name: str,
        parts: Mapping[str, int] | Sequence[tuple[str, int]],
        columns: int,
        *,
        bias: bool = False,
        expanded: bool = False,
        plain: bool = False,
        parallel: Parallel | None = None,
        heads: Mapping[str, int] | None = None,
        sections: Mapping[str, Sequence[int]] | None = None,
        interleave: int = 1,
        order: Sequence[int] = (),
        joins: str | None = None,
        diagonal_blocks: int = 0,
    ) -> None:
        """Add a linear site, whose weight joins one or more modules of the checkpoint.

        `parts` maps each module, a sibling of `name`, to its output features, and `columns` is the number of input
        features. `heads` and `sections` give those fields of `Part` by module, and `interleave` and `order` apply
        to each module that has sections. The other keywords are fields of `LinearSite` and `Matrix`. To use a module
        twice, give `parts` as a list of pairs.
        """
        parent = name[: name.rfind(".") + 1]
        heads, sections = heads or {}, sections or {}
        joined = tuple(
            Part(
                parent + part,
                rows,
                heads.get(part, 0),
                sections=tuple(sections[part]),
                interleave=interleave,
                order=tuple(order),
            )
            if part in sections
            else Part(parent + part, rows, heads.get(part, 0))
            for part, rows in (parts.items() if isinstance(parts, Mapping) else parts)
        )
        matrix = Matrix(parts=joined, columns=columns, parallel=parallel)
        self._linears.append(
            LinearSite(
                name=name,
                layer=layer,
                matrix=matrix,
                bias=bias,
                expanded=expanded,
                plain=plain,
                joins=joins,
                diagonal_blocks=diagonal_blocks,
            )
        )

    def grouped_attention(
        self, site: AttentionSite, inputs: int, input_bias: bool, output_bias: bool, values: str = "v_proj"
    ) -> None:
        """Add a GQA site, with the linear sites `NAME.qkv` (column-parallel) and `NAME.output` (row-parallel).

        `values` is the module that projects the values, which is `k_proj` if they start out equal to the keys.
        """
        queries, stored = site.heads * site.head_dim, [] if site.kv_source else ["k_proj", values]
        parts = [("q_proj", queries), *((module, site.kv_heads * site.head_dim) for module in stored)]
        heads = dict.fromkeys(stored, site.kv_heads)
        self.linear(site.layer, f"{site.name}.qkv", parts, inputs, bias=input_bias, parallel="column", heads=heads)
        self.linear(
            site.layer, f"{site.name}.output", {"o_proj": self.hidden}, queries, bias=output_bias, parallel="row"
        )
        if site.sinks:
            self.tensors[f"{site.name}.sinks"] = PlainTensor((site.heads,), "float32", sharded=True)
        self.attentions.append(site)

    def recurrent(self, site: RecurrentSite) -> None:
        """Add a recurrent site, with the tensors `conv1d`, `A_log`, `dt_bias`, `norm` and Mamba-2's `D` under its name.

        The family adds the projections. The one that feeds the convolution has `site.conv_sections` as its sections.
        """
        if site.heads % site.key_heads:
            message = f"{site.name} has {site.heads} heads, which do not divide into {site.key_heads} groups"
            raise CheckpointError(message)
        sections, is_mamba = site.conv_sections, site.variant == "mamba2"
        tensors = dict.fromkeys(["A_log", "dt_bias", *["D"] * is_mamba], PlainTensor((site.heads,), "float32", True))
        tensors["conv1d.weight"] = PlainTensor((sum(sections), 1, site.conv_width), "float32", True, sections=sections)
        if site.conv_bias:
            tensors["conv1d.bias"] = PlainTensor((sum(sections),), "float32", True, sections=sections)
        norm_width = site.heads * site.value_dim if is_mamba else site.value_dim
        tensors["norm.weight"] = PlainTensor((norm_width,), "float32", sharded=is_mamba)
        self.tensors |= {f"{site.name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        self.recurrents.append(site)

    def gated_mlp(self, layer: int, name: str, width: int, bias: bool = False) -> None:
        """Add a gated MLP's linear sites, `name.gate_up` (column-parallel) and `name.down` (row-parallel)."""
        self.linear(
            layer, f"{name}.gate_up", {"gate_proj": width, "up_proj": width}, self.hidden, bias=bias, parallel="column"
        )
        self.linear(layer, f"{name}.down", {"down_proj": self.hidden}, width, bias=bias, parallel="row")

    def experts(
        self,
        layer: int,
        router: Router,
        count: int,
        width: int,
        module: str = f"mlp.experts.{EXPERT}",
        gate_up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        *,
        name: str | None = None,
        activation: str = "silu",
        gated: bool = True,
        latent: int | None = None,
        swiglu_limit: float = 0.0,
        bias: bool = False,
        alternates: bool = False,
    ) -> None:
        """Add a layer's routed experts and router. `module`, `gate_up` and `down` are their names in the checkpoint.

        In a layer that is not named as Llama's, give `name` in place of `module`: it names the site, and the module
        that holds the numbered experts. `latent` is the width of the experts' input and output, if not the hidden size.
        `alternates` is a field of `Matrix`, and the other keywords are fields of `MoENeed`.
        """
        candidates = count // router.groups * router.kept_groups
        if router.top_k > candidates:
            raise self._config.error("num_experts_per_tok", f"is {router.top_k}, of {candidates} to choose from")
        if router.weight:
            self.tensors[router.weight] = PlainTensor((count, self.hidden), router.dtype)
        for each in filter(None, (router.bias, router.logit_bias)):
            self.tensors[each] = PlainTensor((count,), "float32")
        prefix = f"{name}.{EXPERT}" if name else f"{layer_name(layer)}.{module}"
        hidden, folds = latent or self.hidden, 2 // len(gate_up) if gated else 1
        parts = tuple(Part(f"{prefix}.{each}", folds * width, folds=1 if alternates else folds) for each in gate_up)
        self._experts.append(
            ExpertsSite(
                name=name or f"{layer_name(layer)}.mlp.experts",
                layer=layer,
                router=router,
                gate_up=Matrix(parts=parts, columns=hidden, experts=count, parallel="column", alternates=alternates),
                down=Matrix(parts=(Part(f"{prefix}.{down}", hidden),), columns=width, experts=count, parallel="row"),
                activation=activation,
                gated=gated,
                swiglu_limit=swiglu_limit,
                bias=bias,
            )
        )

    def vocabulary(self, on_disk: Container[str], embedding: str, head: str, tied_by_default: bool = False) -> None:
        """Add the embedding and the LM head, which reads the embedding's tensor if the two are tied."""
        self.tensors[f"{embedding}.weight"] = PlainTensor((self._vocabulary, self.hidden), sharded=True)
        tied = self._config.get("tie_word_embeddings", bool, tied_by_default) and f"{head}.weight" not in on_disk
        parts = {embedding if tied else head: self._vocabulary}
        self.linear(None, "lm_head", parts, self.hidden, plain=True, parallel="column")

    def describe(
        self,
        on_disk: Container[str],
        factory: str,
        max_context: int,
        unused_prefixes: Sequence[str] = (),
        *,
        batch_invariant: bool = False,
    ) -> ModelDescription:
        """Add the embedding, residual norms and LM head that every decoder has, and return the description."""
        self.vocabulary(on_disk, "model.embed_tokens", "lm_head")
        for layer in self.layers:
            self.norm(f"{layer_name(layer)}.input_layernorm", self.hidden)
            self.norm(f"{layer_name(layer)}.post_attention_layernorm", self.hidden)
        self.norm("model.norm", self.hidden)
        return self.collected(factory, max_context, unused_prefixes, batch_invariant=batch_invariant)

    def collected(
        self, factory: str, max_context: int, unused_prefixes: Sequence[str] = (), *, batch_invariant: bool = False
    ) -> ModelDescription:
        """Return the description of exactly the sites and tensors that have been added."""
        return ModelDescription(
            architecture=self._config.architecture,
            factory=factory,
            config=dict(self._config.values),
            hidden_size=self.hidden,
            vocab_size=self._vocabulary,
            max_context=max_context,
            linears=tuple(self._linears),
            experts=tuple(self._experts),
            attentions=tuple(self.attentions),
            recurrents=tuple(self.recurrents),
            tensors=self.tensors,
            unused_prefixes=tuple(unused_prefixes),
            batch_invariant=batch_invariant,
        )
