"""The time of one step of a plan: its target's pass over a batch, its draft's passes, and the host's work."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from core.api import UNQUANTIZED, AttentionNeed, LinearNeed, MoENeed, RecurrentNeed, Role, dtype_bytes
from core.api.models import LM_HEAD, ModelDescription
from core.plan import ALL_TOKENS, Binding, Plan
from core.planning.estimate import efficiencies as known
from core.planning.estimate.collectives import Links
from core.planning.estimate.duration import Duration
from core.planning.estimate.kernels import Call, Kernel, elementwise
from core.planning.estimate.tuned import Correction, TimedOn, find_correction
from core.planning.inputs.machine.hardware import Device

NOTHING = Call(0, 0)


@dataclass(frozen=True, slots=True)
class Batch:
    """The work of the busiest DP-attention group in one step."""

    decode: Call
    prefill: Call
    decoding_groups: float = 1
    prefilling_groups: float = 1
    """How many groups have such a `decode`, and such a `prefill`."""

    @property
    def gathered(self) -> float:
        """The tokens of all groups together, which the experts see."""
        return self.decode.tokens * self.decoding_groups + self.prefill.tokens * self.prefilling_groups

    @property
    def verified(self) -> int:
        """The tokens of each request that decodes."""
        return round(self.decode.tokens / self.decode.sequences) if self.decode.tokens else 0

    @property
    def tokens(self) -> float:
        return self.decode.tokens + self.prefill.tokens

    @property
    def sampled(self) -> float:
        return self.decode.tokens + self.prefill.sequences


@dataclass(frozen=True, slots=True)
class _Sites:
    """Sites that run the same kernel in steps of a range of `tokens`."""

    kernel: Kernel
    count: int
    tokens: tuple[int, int] = ALL_TOKENS
    is_head: bool = False
    correction: Correction | None = None

    def call_in(self, batch: Batch) -> Call:
        need = self.kernel.need
        if isinstance(need, AttentionNeed | RecurrentNeed):
            return batch.prefill if need.phase == "prefill" else batch.decode
        return Call(batch.gathered if isinstance(need, MoENeed) else batch.sampled if self.is_head else batch.tokens)

    def time(self, call: Call, device: Device) -> Duration:
        """Return the time that one of these sites adds to a pass."""
        alone = self.kernel.time(call, device) * (self.correction.at(call.tokens) if self.correction else 1)
        return alone * max(1 - self.kernel.head_start(call) / alone.seconds, 0)


class _Pass:
    """One forward pass of the target or the draft, through all pipeline stages."""

    def __init__(self, plan: Plan, role: Role, device: Device, tables: Sequence[TimedOn]) -> None:
        model = plan.draft.model if role == "draft" and plan.draft else plan.model
        bindings = [each for each in plan.bindings if each.role == role]
        # A draft decodes and verifies with separate kernels, of which a pass runs one.
        if any(each.phase == "decode" for each in bindings):
            bindings = [each for each in bindings if each.phase != "verify"]
        self.sites = [*_bound_sites(plan, bindings, tables), *_unbound_sites(plan, model)]
        if role == "draft" and not any(each.is_head for each in self.sites):  # It shares the target's LM head.
            heads = [each for each in plan.bindings if each.role == "target" and LM_HEAD in each.sites]
            self.sites += [each for each in _bound_sites(plan, heads, tables) if each.is_head]
        self._model, self._layout, self._device = model, plan.layout, device
        self._links = Links(device, plan.layout.local_ranks)
        self._value_bytes = dtype_bytes(plan.dtype)
        self._dispatches = any(each.kind == "dispatch" for each in bindings)

        inner = [site for site in model.linears if site.layer is not None and not site.expanded]
        # A block is attention, a recurrent layer, an MLP or an MoE. It begins with a norm, and ends with a sum.
        with_experts = {site.layer for site in model.experts}
        mixers = [*(site.layer for site in model.attentions), *(site.layer for site in model.recurrents)]
        self._dense_blocks = sum(site.matrix.parallel == "row" and site.layer not in with_experts for site in inner)
        self._dense_blocks += sum(layer in with_experts for layer in mixers)
        blocks = self._dense_blocks + len(model.experts)
        # What a column-parallel GEMM writes passes through an activation, or RoPE and the KV write.
        widened = [site.matrix.rows for site in inner if site.matrix.parallel == "column"]
        self._carried = model.carried_width or 2 * model.hidden_size
        self._small_kernels = blocks + len(widened) + known.KERNELS_AROUND_A_PASS
        self._small_values = 2 * blocks * self._carried + 1.5 * sum(widened)
        self.launches = self._small_kernels + len(model.linears) + 2 * len(mixers) + 5 * len(model.experts)
        # Prefill graphs are cut at each attention layer, which runs between two of them.
        self.piecewise_launches = known.KERNELS_AROUND_A_PASS + 3 * len(mixers)

    def time(self, batch: Batch) -> Duration:
        values = batch.tokens * self._small_values + 4 * batch.sampled * self._model.vocab_size
        total = elementwise(self._small_kernels, values * self._value_bytes, self._device)
        for each in self.sites:
            call = each.call_in(batch)
            if each.tokens[0] <= math.ceil(call.tokens) <= each.tokens[1]:
                total += each.time(call, self._device) * each.count
        return total + self._collectives(batch) if self._layout.replica_ranks > 1 else total

    def _collectives(self, batch: Batch) -> Duration:
        model, layout, links = self._model, self._layout, self._links
        row, group = model.hidden_size * self._value_bytes, layout.attention_tp
        total = links.all_reduce(batch.tokens * row, group) * (self._dense_blocks + 1)  # One is the embedding's.
        total += links.all_gather(batch.sampled * model.vocab_size * self._value_bytes, group)
        if self._dispatches:
            sent = batch.tokens / group * min(model.experts[0].router.top_k, layout.tp) * row
            moe = links.all_to_all(sent, layout.tp) * 2 + links.all_reduce(batch.tokens * row, group)
        elif layout.attention_dp > 1:
            moe = links.all_gather(batch.gathered * row, layout.tp) * 2
        else:
            moe = links.all_reduce(batch.tokens * row, layout.tp)
        handed_on = links.send(batch.tokens * self._carried * self._value_bytes, across_nodes=layout.nodes > 1)
        return total + moe * len(model.experts) + handed_on * (layout.pp - 1)


class StepTimer:
    """Estimates the steps of a plan on a device. `tables` hold the timings that correct it, the preferred first."""

    def __init__(self, plan: Plan, device: Device, tables: Sequence[TimedOn] = ()) -> None:
        self._plan = plan
        self._target = _Pass(plan, "target", device, tables)
        self._draft = _Pass(plan, "draft", device, tables) if plan.draft else None
        self._graphed_requests = max(plan.graph_batch_sizes, default=0)
        self._graphed_tokens = max(plan.graph_token_counts, default=0)
        self.is_corrected = any(each.correction for each in self._target.sites)

    def time(self, batch: Batch) -> Duration:
        """Return the time from a step's start to its tokens."""
        on_device, launches = Duration(), 0
        for part in _target_batches(batch):
            drafted = list(self._draft_batches(part))
            on_device += self._target.time(part)
            if self._draft:
                on_device = sum((self._draft.time(each) * passes for each, passes in drafted), on_device)
            launches += self._launches(part, sum(passes for _, passes in drafted))
        scheduling = (known.HOST_STEP_US + known.HOST_REQUEST_US * batch.decode.sequences) * known.MICROSECOND
        launching = launches * known.HOST_LAUNCH_US * known.MICROSECOND
        hidden, exposed = (launching + scheduling, 0.0) if self._plan.overlap else (launching, scheduling)
        return on_device + Duration(launches=max(hidden - on_device.seconds, 0) + exposed)

    def _launches(self, batch: Batch, draft_passes: int) -> int:
        """Count the kernels and pieces of graphs that the host launches one by one."""
        if not batch.prefill.tokens and batch.decode.sequences <= self._graphed_requests:
            return 0
        may_be_piecewise = batch.prefill.tokens or (self._plan.speculation and not self._graphed_requests)
        is_piecewise = may_be_piecewise and batch.tokens <= self._graphed_tokens
        of_target = self._target.piecewise_launches if is_piecewise else self._target.launches
        return of_target + (draft_passes * self._draft.launches if self._draft else 0)

    def _draft_batches(self, batch: Batch) -> Iterator[tuple[Batch, int]]:
        """Yield the draft's batches, each with its number of passes.

        The draft first sees all that the target saw. Unless it drafts a block at once, it then grows its tokens.
        """
        yield batch, 1
        plan, decode = self._plan, batch.decode
        if plan.speculation and plan.draft and batch.verified > 2 and not plan.draft.model.block_size:
            need = plan.speculation.need
            tokens = decode.sequences * (need.top_k if batch.verified == need.draft_tokens else 1)
            grown = Batch(replace(decode, tokens=tokens), NOTHING, batch.decoding_groups)
            yield grown, min(need.depth, batch.verified) - 2


def _target_batches(batch: Batch) -> list[Batch]:
    """A step that verifies drafts does so apart from its prompt chunks, and so reads the weights twice."""
    if batch.verified > 1 and batch.prefill.tokens:
        return [replace(batch, prefill=NOTHING), replace(batch, decode=NOTHING)]
    return [batch]


def _bound_sites(plan: Plan, bindings: Sequence[Binding], tables: Sequence[TimedOn]) -> Iterator[_Sites]:
    width = plan.speculation.need.draft_tokens if plan.speculation else 1
    for each in bindings:
        need = each.need
        if isinstance(need, LinearNeed | MoENeed):
            shape = (need.rows, need.columns) if isinstance(need, LinearNeed) else (need.gate_up_rows, need.hidden)
            specs = plan.format_of(each).tensors
            size = sum(math.prod(spec.shape(*shape)) * dtype_bytes(spec.dtype or plan.dtype) for spec in specs)
            kernel = Kernel(need, size / math.prod(shape), each.activation_quant)
        elif isinstance(need, AttentionNeed | RecurrentNeed):
            kernel = Kernel(need)
        else:
            continue
        correction = find_correction(kernel, each.id, width, tables)
        for is_head, count in Counter(site == LM_HEAD for site in each.sites).items():
            yield _Sites(kernel, count, each.tokens, is_head, correction)


def _unbound_sites(plan: Plan, model: ModelDescription) -> Iterator[_Sites]:
    """Yield the GEMMs that no backend runs: routers, and matrices that the model multiplies itself."""
    shapes = Counter((site.matrix.rows, site.matrix.columns) for site in model.linears if site.expanded)
    shapes += Counter((site.down.experts * plan.layout.ep, site.down.rows) for site in model.experts)
    for (rows, columns), count in shapes.items():
        need = LinearNeed(device=plan.device, dtype=plan.dtype, weight_format=UNQUANTIZED, rows=rows, columns=columns)
        yield _Sites(Kernel(need, dtype_bytes(plan.dtype)), count)
