"""The Plan: every choice, made once. It is all that the engine is told."""

from bisect import bisect_right
from typing import Literal

from msgspec import Struct

from core.api import (
    CPU,
    ActivationQuant,
    AttentionNeed,
    GraphSupport,
    Kind,
    LinearNeed,
    MoENeed,
    Phase,
    Role,
    SpeculativeNeed,
    TensorSpec,
)
from core.description import ModelDescription, Tower

AnyNeed = LinearNeed | MoENeed | AttentionNeed | SpeculativeNeed


class Source(Struct, frozen=True):
    """Where a model's files are, or will be once they are downloaded."""

    folder: str
    repo: str | None = None
    revision: str | None = None
    cache_dir: str | None = None


class Binding(Struct, frozen=True, kw_only=True):
    """The backend of all sites that have one need."""

    role: Role
    need: AnyNeed
    sites: tuple[str, ...]
    layers: tuple[int, ...]
    backend: str
    plugin: str
    factory: str
    libraries: tuple[str, ...]
    """Those that the backend and its chosen offer require."""
    graph: GraphSupport
    activation_quant: ActivationQuant
    workspace_bytes: int
    has_run: bool
    """On this kind of device."""

    @property
    def kind(self) -> Kind:
        return self.need.KIND

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.backend}"

    @property
    def weight_format(self) -> str | None:
        return self.need.weight_format if isinstance(self.need, LinearNeed | MoENeed) else None

    @property
    def phase(self) -> Phase | None:
        return self.need.phase if isinstance(self.need, AttentionNeed) else None


class Tuned(Struct, frozen=True):
    """What `core tune` found fastest for one of a backend's choices."""

    backend: str
    """As KIND:NAME."""
    shape: str
    tokens: int
    knobs: dict[str, int]

    @property
    def key(self) -> tuple[str, str, int]:
        return self.backend, self.shape, self.tokens


class FormatPlan(Struct, frozen=True):
    name: str
    tensors: tuple[TensorSpec, ...]
    dequantize: str
    quantize: str | None


class WeightsPlan(Struct, frozen=True, kw_only=True):
    source: Source
    files: tuple[str, ...]
    dummy: bool
    formats: dict[str, FormatPlan]
    site_formats: dict[str, str]
    """Each site's format in memory."""
    quantize_at_load: bool
    """The files are unquantized, whatever those formats are."""
    size: int
    """In memory, in bytes."""


class DraftPlan(Struct, frozen=True):
    model: ModelDescription
    weights: WeightsPlan


class SpeculationPlan(Struct, frozen=True, kw_only=True):
    need: SpeculativeNeed
    factory: str
    draft: DraftPlan | None
    host_planned: bool
    """Some attention backend must be told exact lengths, so the host waits for them before every pass."""


class SlidingPlan(Struct, frozen=True, kw_only=True):
    """The second group of layers, with a page table and a pool of its own: those that see only a window."""

    window: int
    bytes_per_token: int
    min_tokens: int
    """The most that one sequence holds: its window and one step's tokens, in whole pages."""
    ratio: float
    """Of its pool's size to the first group's."""


class KVCost(Struct, frozen=True, kw_only=True):
    """What a pool takes in memory. Its size is counted in tokens of the first group, whose layers keep them all."""

    page_size: int
    bytes_per_token: int
    """Of the first group."""
    sliding: SlidingPlan | None

    @property
    def groups(self) -> int:
        return 2 if self.sliding else 1

    def group_of(self, need: AttentionNeed) -> int:
        return 1 if self.sliding and need.window else 0

    def sliding_tokens(self, tokens: int) -> int:
        if not self.sliding:
            return 0
        share = int(tokens * self.sliding.ratio) // self.page_size * self.page_size
        return min(tokens, max(share, self.sliding.min_tokens))

    def group_pages(self, pages: int) -> tuple[int, ...]:
        return (pages, self.sliding_tokens(pages * self.page_size) // self.page_size)[: self.groups]

    def size(self, tokens: int) -> int:
        sliding = self.sliding_tokens(tokens) * self.sliding.bytes_per_token if self.sliding else 0
        return tokens * self.bytes_per_token + sliding

    def tokens_within(self, size: float) -> int:
        """In whole pages, and few enough for int32 slots."""
        pools = range(self.page_size, 2**31 - self.page_size, self.page_size)
        return bisect_right(pools, size, key=self.size) * self.page_size


class KVPlan(KVCost, frozen=True, kw_only=True):
    dtype: str
    layout: str
    """The target's. A draft of another kind of attention has its own."""
    factories: dict[str, str]
    """By layout."""
    tokens: int
    """An estimate on a GPU, where free memory is measured after loading."""
    min_tokens: int
    """What one full-length sequence takes. With less, start-up fails."""
    max_tokens: int
    """The pool is never larger, however much memory is free."""


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """Bytes on one device."""

    total: int
    weights: int
    reserve: int
    """For activations, graphs, workspaces and the sampler."""


class Layout(Struct, frozen=True, kw_only=True):
    """Within a replica, the ranks of an attention group are neighbours, and so are those of an expert group."""

    tp: int
    """The ranks of one replica, over all nodes."""
    ep: int
    attention_dp: int
    replicas: int
    nodes: int
    collectives: Literal["none", "gloo", "nccl"]

    @property
    def attention_tp(self) -> int:
        return self.tp // self.attention_dp

    @property
    def experts_tp(self) -> int:
        return self.tp // self.ep

    @property
    def ranks(self) -> int:
        return self.tp * self.replicas

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.nodes


class NodePlan(Struct, frozen=True, kw_only=True):
    """What may differ from node to node."""

    rank: int
    address: str | None
    """Node 0's, as `host:port`."""
    timeout: int
    first_gpu: int
    gpu_step: int


_ALWAYS_GRAPHED_TOKENS = 2048
_BUSY_PRODUCTS = 2**37
"""Tokens times a matrix's weights. A GPU takes longer over this many than the host takes to launch the next matrix."""


def most_graphed_tokens(model: ModelDescription, step_tokens: int) -> int:
    """Graphs keep their activations, so only a model with light layers, which waits for the host, has long ones."""
    sizes = [site.matrix.rows * site.matrix.columns for site in model.linears if site.layer is not None]
    sizes += [site.router.top_k * each.rows * each.columns for site in model.experts for each in site.matrices]
    is_light = step_tokens * sum(sizes) < _BUSY_PRODUCTS * len(sizes)
    return step_tokens if is_light else min(step_tokens, _ALWAYS_GRAPHED_TOKENS)


class Plan(Struct, frozen=True, kw_only=True):
    model: ModelDescription
    """Like every shape and size here, it is one rank's share."""
    weights: WeightsPlan
    towers: tuple[Tower, ...]
    """Those of the model's that are loaded."""
    speculation: SpeculationPlan | None
    device: str
    """`cpu`, or a GPU architecture."""
    layout: Layout
    node: NodePlan
    libraries: dict[str, str]
    """The versions of torch, of the chosen plugins, and of what they require."""
    dtype: str
    bindings: tuple[Binding, ...]
    options: dict[str, str]
    """The values of the backends' own flags."""
    tuning: tuple[Tuned, ...]
    kv: KVPlan
    memory: MemoryPlan
    context_length: int
    max_sequences: int
    chunk_size: int
    """The most prompt tokens in one step."""
    step_width: int
    """The most positions that one decode step caches for a request."""
    graph_batch_sizes: tuple[int, ...]
    overlap: bool
    prefix_cache: bool
    fused_ops: bool
    seed: int | None
    prefill_graphs: bool = False
    """Whether steps that hold prompts run in CUDA graphs. They may even where decode steps cannot."""

    @property
    def draft(self) -> DraftPlan | None:
        return self.speculation.draft if self.speculation else None

    def format_of(self, binding: Binding) -> FormatPlan:
        weights = self.draft.weights if binding.role == "draft" and self.draft else self.weights
        return weights.formats[str(binding.weight_format)]

    @property
    def on_gpu(self) -> bool:
        return self.device != CPU

    @property
    def max_step_tokens(self) -> int:
        return self.chunk_size + self.max_sequences * self.step_width

    @property
    def graph_token_counts(self) -> tuple[int, ...]:
        """The token counts for which prefill graphs are captured."""
        if not self.prefill_graphs:
            return ()
        most = most_graphed_tokens(self.model, self.chunk_size + self.max_sequences)
        ladder = [16, 32, *range(64, 1024, 64), *range(1024, 2048, 128)]
        ladder += [2**power * eighths // 8 for power in range(11, most.bit_length()) for eighths in range(8, 16)]
        # Under load, most steps are a whole chunk and the requests that decode.
        ladder += [self.chunk_size + decoding for decoding in (0, 64, 128)]
        return (*sorted({count for count in ladder if count < most}), most)

    @property
    def pages_per_sequence(self) -> int:
        return self.kv.min_tokens // self.kv.page_size
