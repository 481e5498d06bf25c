"""The `Plan` itself, which gathers the other records of this package."""

import math

from msgspec import Struct
from msgspec.structs import replace

from core.api import (
    CPU,
    SpeculativeNeed,
)
from core.api.models import ModelDescription, MRope, Tower
from core.plan.bindings import Binding, Tuned
from core.plan.disaggregation import DisaggregationPlan
from core.plan.lora import LoRAPlan
from core.plan.memory import KVPlan, MemoryPlan
from core.plan.parallel import Layout, NodePlan, StagePlan
from core.plan.stages import stage_bindings, stage_model
from core.plan.weights import DraftPlan, FormatPlan, WeightsPlan


class SpeculationPlan(Struct, frozen=True, kw_only=True):
    """The plan for speculative decoding: its need, the factory of its worker, and its draft model if it has one."""

    need: SpeculativeNeed
    factory: str
    draft: DraftPlan | None
    host_planned: bool
    """Whether an attention backend needs exact lengths, so that the host waits for them before every pass."""
    adaptive: bool = False
    """Whether drafts are shortened or skipped when they would cost more time than they save."""
    token_map: str | None = None
    """The file that lists the tokens to which the draft model is limited."""


_VERIFIED_PER_REQUEST, _ALWAYS_VERIFIED = 4, 1024


def most_verified_tokens(max_sequences: int) -> int:
    """Return the most tokens in a speculative step whose drafts can be shortened.

    Each has its own logits, which would otherwise take tens of GiB. A step of this size is bound by arithmetic, so more
    draft tokens would cost as much as decoding them.
    """
    return max(_VERIFIED_PER_REQUEST * max_sequences, _ALWAYS_VERIFIED)


_ALWAYS_GRAPHED_TOKENS = 2048
_GPU_BOUND_GEMM_SIZE = 2**37
"""The GEMM size, as tokens times weights, that takes a GPU longer than the host takes to launch the next GEMM."""
_EFFICIENT_GEMM_TOKENS = 4096
"""The step size from which a dense model's GEMMs run within about 2% of their peak rate, as measured on an H200."""


def _gpu_bound_tokens(model: ModelDescription) -> float:
    """Return the step size, in tokens, from which the model's mean GEMM is bound by the GPU and not by its launch."""
    sizes = [site.matrix.rows * site.matrix.columns for site in model.linears if site.layer is not None]
    sizes += [site.router.top_k * each.rows * each.columns for site in model.experts for each in site.matrices]
    return _GPU_BOUND_GEMM_SIZE * len(sizes) / sum(sizes) if sizes else 0


def most_graphed_tokens(model: ModelDescription, step_tokens: int) -> int:
    """Return the largest step, in tokens, that gets a prefill graph.

    Graphs keep their activations in memory, so only a launch-bound model with small layers gets long ones.
    """
    is_light = step_tokens < _gpu_bound_tokens(model)
    return step_tokens if is_light else min(step_tokens, _ALWAYS_GRAPHED_TOKENS)


class Plan(Struct, frozen=True, kw_only=True):
    """Every decision about how a model is served, made before any weights load. The engine is built from it."""

    model: ModelDescription
    """The target model. Like every shape and size in the plan, it describes one rank's shard."""
    weights: WeightsPlan
    towers: tuple[Tower, ...]
    """The model's vision and audio encoders that are to be loaded."""
    speculation: SpeculationPlan | None
    device: str
    """The kind of device: `cpu`, or a GPU architecture."""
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
    """The chunked prefill size: the most prompt tokens in one step."""
    step_width: int
    """The most positions that one decode step caches for a request."""
    graph_batch_sizes: tuple[int, ...]
    overlap: bool
    prefix_cache: bool
    fused_ops: bool
    seed: int | None
    prefill_graphs: bool = False
    """Whether steps that hold prompts run in CUDA graphs. They may even where decode steps cannot."""
    lora: LoRAPlan | None = None
    disaggregation: DisaggregationPlan | None = None
    deterministic: bool = False
    """Whether a request's tokens and logprobs must have the same bits in any batch. The target's needs then say so."""
    memory_saver: bool = False
    """Whether the weights and the KV pool are in memory that can be released and resumed."""
    stages: tuple[StagePlan, ...] = ()
    """The pipeline stages, if there are several. The bytes in `memory`, `kv` and `weights` are the fullest stage's."""
    stage: StagePlan | None = None
    """In a result of `of_stage`, the stage whose bindings and bytes this plan has."""

    def of_stage(self, index: int) -> "Plan":
        """Return the plan from which one pipeline stage builds its model and caches. Its `model` stays whole."""
        if not self.stages:
            return self
        stage, cost = self.stages[index], self.stages[index].kv
        return replace(
            self,
            stage=stage,
            bindings=stage_bindings(self.bindings, stage_model(self.model, stage.layers)),
            weights=replace(self.weights, size=stage.weights - stage.lora),
            kv=replace(self.kv, bytes_per_token=cost.bytes_per_token, sliding=cost.sliding, state=cost.state),
            memory=replace(self.memory, weights=stage.weights, reserve=stage.reserve),
        )

    @property
    def is_first_stage(self) -> bool:
        """Whether this plan's ranks embed tokens and run the towers."""
        return self.stage is None or self.stage == self.stages[0]

    @property
    def is_last_stage(self) -> bool:
        """Whether this plan's ranks compute logits and sample."""
        return self.stage is None or self.stage == self.stages[-1]

    @property
    def draft(self) -> DraftPlan | None:
        return self.speculation.draft if self.speculation else None

    @property
    def verify_limits(self) -> dict[int, int]:
        """The most requests in a decode step, for each number of tokens that it may run for each, the largest first.

        With adaptive speculation those are the whole draft, a short chain and no draft. Each has its own CUDA graphs.
        """
        if not (self.speculation and self.speculation.adaptive):
            return {self.speculation.need.draft_tokens if self.speculation else 1: self.max_sequences}
        need, most = self.speculation.need, most_verified_tokens(self.max_sequences)
        short = min(round(math.sqrt(need.draft_tokens)), need.depth)
        widths = {need.draft_tokens: need.width, short: short, 1: 1}
        return {tokens: min(most // width, self.max_sequences) for tokens, width in widths.items()}

    @property
    def mrope(self) -> MRope | None:
        """The M-RoPE of the loaded image tower, if it has any."""
        return next((tower.mrope for tower in self.towers if tower.mrope), None)

    @property
    def bidirectional_images(self) -> bool:
        """Whether the tokens of an image see each other in some layers, so that no prefill chunk may end inside one."""
        return bool(self.towers) and any(site.bidirectional for site in self.model.attentions)

    @property
    def fixed_weight_bindings(self) -> list[Binding]:
        """The target's bindings that rule out weight updates, since their kernels might keep the old weights."""
        return [each for each in self.bindings if each.role == "target" and each.sees_weights and not each.updatable]

    def format_of(self, binding: Binding) -> FormatPlan:
        """Return the weight format of a linear or MoE binding."""
        weights = self.draft.weights if binding.role == "draft" and self.draft else self.weights
        return weights.formats[str(binding.weight_format)]

    @property
    def on_gpu(self) -> bool:
        return self.device != CPU

    @property
    def max_step_tokens(self) -> int:
        """The most tokens in one step: a full prefill chunk, and a decode of every request."""
        return self.chunk_size + self.max_sequences * self.step_width

    @property
    def saturating_tokens(self) -> int:
        """The prompt tokens that saturate the GPU. A step that has this many starts no further prompt.

        More would add almost no throughput, but delay the first token of every prompt in the step. It is at least half
        the chunk size, so that raising that still gives larger steps. Experts each see only a share of the tokens, so
        an MoE model fills the whole chunk.
        """
        if not self.on_gpu or self.model.experts or self.stages:
            return self.chunk_size
        efficient = max(math.ceil(_gpu_bound_tokens(self.model)), _EFFICIENT_GEMM_TOKENS)
        return min(max(efficient, self.chunk_size // 2), self.chunk_size)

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
        """The pages that one full-length sequence takes, which is the width of the page table."""
        return self.kv.min_tokens // self.kv.page_size
