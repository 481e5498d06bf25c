"""Sizes the memory: the limits of a step, the KV pool that fits beside it, and the context that the pool can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from msgspec import structs

from core.api import CPU, dtype_bytes
from core.api.models import ModelDescription
from core.plan import KVCost, MemoryPlan, SlidingPlan
from core.planning.inputs.machine.hardware import GIB, Device
from core.planning.problems import Edit, Shortfall
from core.planning.settings import DEFAULT_SWA_RATIO, Settings
from core.planning.solve.sizing.demand import Demand, Sizes
from core.planning.solve.sizing.host_tier import staging_bytes
from core.planning.solve.sizing.reserve import rope_bytes, step_bytes
from core.planning.solve.sizing.shortages import with_shortages
from core.planning.solve.sizing.state_memory import bytes_per_slot, fit_state

_CPU_POOL_BYTES = 2 * GIB
_POOLED_SEQUENCES_FACTOR = 4  # Texts to embed are short, and need no sampler, so a step takes more of them.
_DEPENDABLE = 0.9  # The share of an estimated KV pool that start-up is sure to find.


def fit_memory(
    demand: Demand,
    like: Sizes | None = None,
    *,
    settings: Settings,
    device: Device,
    sharing: int,
    more_ranks: Sequence[Edit],
) -> Sizes:
    """Divide one rank's memory among weights, a step's reserve and the caches, and choose the context length.

    `sharing` ranks divide one device's memory. `more_ranks` holds the edits to suggest if memory is short. For a
    pipeline stage, `like` has the sizes of the stage whose request limit, SWA ratio and state slots it must share.
    """
    device = replace(device, memory=device.memory // sharing)
    budget = _Budget(demand, settings, device, sharing, like)
    if like:
        budget.share_slots_of(like)
    elif bytes_per_slot(demand.bindings):
        budget.add_state_slots(more_ranks)
    sizes, longest = budget.with_kv_pool()
    sizes = with_shortages(sizes, longest, demand, settings, device, more_ranks)
    return sizes if device.architecture != CPU else replace(sizes, max_tokens=sizes.tokens)


class _Budget:
    """One rank's memory, from which are taken a step's reserve, then any state slots, and last the KV pool."""

    def __init__(self, demand: Demand, settings: Settings, device: Device, sharing: int, like: Sizes | None) -> None:
        self._demand, self._settings, self._device, self._sharing = demand, settings, device, sharing
        self._on_gpu = device.architecture != CPU
        self._free = device.memory - demand.weights
        self._static = device.memory * ((self._on_gpu and settings.mem_fraction_static) or 1) - demand.weights
        self._notes: list[str] = []
        self._shortfalls: list[Shortfall] = []

        pooling, most = demand.model.pooling, demand.max_context
        self._context = min(settings.context_length or (pooling and pooling.max_length) or most, most)
        usual_sequences = (256 if self._on_gpu else 32) * (_POOLED_SEQUENCES_FACTOR if pooling else 1)
        self._sequences = -(-(settings.max_running_requests or usual_sequences) // demand.dp_groups)
        self._chunk = self._choose_chunk()
        self._cost = self._choose_cost(like)

        rope = rope_bytes(demand.model, min(self._context, self._cost.tokens_within(self._free)))
        # The allocator keeps blocks of several shapes.
        encoding = 2 * demand.towers.activations(self._context) * dtype_bytes(demand.dtype)
        staging = 2 * staging_bytes(self._cost, demand.bindings) if settings.enable_hierarchical_cache else 0
        self._beside_a_step = rope + encoding + staging

    def share_slots_of(self, like: Sizes) -> None:
        """Take another pipeline stage's request limit and number of state slots."""
        slot_bytes = bytes_per_slot(self._demand.bindings)
        state = like.cost.state and structs.replace(like.cost.state, bytes_per_slot=slot_bytes)
        self._cost, self._sequences = structs.replace(self._cost, state=state), like.max_sequences
        self._notes = list(like.pool_notes)
        self._shortfalls = [each for each in like.shortfalls if each.subject == "requests"]

    def add_state_slots(self, more_ranks: Sequence[Edit]) -> None:
        """Size the pool of recurrent state, which may lower the request limit."""
        demand, settings, sequences = self._demand, self._settings, self._sequences

        def free_beside(running: int) -> float:
            return min(self._static, self._free - self._reserve(running))

        asked = self._cost.size(demand.held_by_sequence(self._context)) / _DEPENDABLE if settings.context_length else 0
        limits = bytes_per_slot(demand.bindings), sequences, demand.page_size, demand.dp_groups
        fit = partial(fit_state, settings, *limits, on_gpu=self._on_gpu, room=free_beside(sequences) - asked)
        if self._on_gpu:  # If the slots let fewer requests run, a step needs less, which leaves more to divide.
            state = fit(budget=free_beside(fit(budget=free_beside(sequences)).sequences))
        else:
            state = fit(budget=min(free_beside(sequences), _CPU_POOL_BYTES / self._sharing))
        self._cost, self._sequences = structs.replace(self._cost, state=state.plan), state.sequences
        self._notes += state.notes
        self._shortfalls += [replace(each, edits=(*each.edits, *more_ranks)) for each in state.shortfalls]

    def with_kv_pool(self) -> tuple[Sizes, int]:
        """Give the rest to the KV pool. Returns the sizes for the wanted context, and the longest one sure to fit."""
        demand, cost, reserve = self._demand, self._cost, self._reserve(self._sequences)
        max_tokens = self._most_tokens()
        tokens = min(max_tokens, cost.tokens_within(self._free - reserve - cost.state_bytes))
        # The pool is an estimate on a GPU, so a context that is chosen for the operator leaves some room for error.
        dependable = tokens if tokens == max_tokens else cost.tokens_within(_DEPENDABLE * cost.size(tokens))
        if self._on_gpu and self._sharing > 1:  # Each rank would otherwise take all the memory that it finds free.
            tokens = max_tokens = dependable
        sizes = Sizes(
            context_length=self._context,
            max_sequences=self._sequences,
            chunk_size=self._chunk,
            memory=MemoryPlan(total=self._device.memory, weights=demand.weights, reserve=reserve),
            cost=cost,
            tokens=tokens,
            min_tokens=demand.held_by_sequence(self._context),
            max_tokens=max_tokens,
            notes=tuple(self._notes),
            pool_notes=tuple(self._notes),
            shortfalls=tuple(self._shortfalls),
        )
        return sizes, dependable - demand.step_width + 1

    def _choose_chunk(self) -> int:
        asked, context = self._settings.chunked_prefill_size, self._context
        chunk = context if asked == -1 else -(-(asked or _default_chunk(self._device)) // self._demand.dp_groups)
        if not self._demand.model.is_encoder or chunk >= context:
            return chunk
        if asked:
            self._notes.append(
                f"--chunked-prefill-size is taken as {context}, since an encoder computes a text in one step"
            )
        return context

    def _choose_cost(self, like: Sizes | None) -> KVCost:
        demand, by_window = self._demand, self._demand.bytes_per_token
        if demand.model.pooling:  # No page outlives its text, so windows would free nothing.
            by_window = {0: sum(by_window.values())}
        # While one speculative step is in flight and the next is scheduled, either may turn out to keep a single token.
        step_tokens = max(self._chunk, 2 * demand.step_width)
        cost = _cost(by_window, demand.page_size, self._context, step_tokens, self._settings)
        if like and like.cost.sliding and cost.sliding:
            return structs.replace(cost, sliding=structs.replace(cost.sliding, ratio=like.cost.sliding.ratio))
        if cost.sliding and (ratio := _balanced_ratio(demand.model, cost, self._settings)):
            self._notes.append(
                f"--swa-full-tokens-ratio is taken as {ratio:g}, so that windows get at most half the KV memory"
            )
            return structs.replace(cost, sliding=structs.replace(cost.sliding, ratio=ratio))
        return cost

    def _reserve(self, sequences: int) -> int:
        return self._beside_a_step + step_bytes(self._demand, self._chunk, sequences, on_gpu=self._on_gpu)

    def _most_tokens(self) -> int:
        """Return the limit on the KV pool, however much memory is free."""
        demand, settings, cost = self._demand, self._settings, self._cost
        one, ceiling = demand.held_by_sequence(self._context), float("inf")
        if self._on_gpu and settings.mem_fraction_static:
            ceiling = cost.tokens_within(self._static - cost.state_bytes)
        elif not self._on_gpu and not settings.max_total_tokens:
            usual = min(cost.tokens_within(_CPU_POOL_BYTES / self._sharing), self._sequences * one)
            ceiling = max(usual, one if settings.context_length else 0)
        if demand.model.pooling and not settings.max_total_tokens:  # The pool holds one step's texts, or one long text.
            ceiling = min(ceiling, max(one, self._chunk + self._sequences * demand.page_size))
        return demand.whole_pages(min(ceiling, settings.max_total_tokens or ceiling, 2**31 - 1 - demand.page_size))


def _cost(
    bytes_per_token: Mapping[int, int], page_size: int, context: int, step_tokens: int, settings: Settings
) -> KVCost:
    """Return the KV cache's memory cost, with a separate SWA pool if the windows are shorter than the context."""
    total, windows = sum(bytes_per_token.values()), [window for window in bytes_per_token if window]
    if not windows or max(windows) >= context or settings.disable_hybrid_swa_memory:
        return KVCost(page_size=page_size, bytes_per_token=total, sliding=None)
    full, pages = bytes_per_token.get(0, 0), -(-(max(windows) + step_tokens) // page_size)
    sliding = SlidingPlan(
        window=max(windows),
        bytes_per_token=total - full,
        min_tokens=(pages + 1) * page_size,  # The window and the step's tokens may start anywhere in a page.
        ratio=settings.swa_full_tokens_ratio or DEFAULT_SWA_RATIO,
    )
    return KVCost(page_size=page_size, bytes_per_token=full, sliding=sliding)


def _balanced_ratio(model: ModelDescription, cost: KVCost, settings: Settings) -> float | None:
    """Return the SWA ratio that replaces the default for compressed attention, or None to keep the setting.

    Compressor tails make a token in the window cost far more than one outside it, so the default would leave the
    entries of long sequences almost no memory.
    """
    is_compressed = any(site.compress_ratio for site in model.attentions)
    if not (cost.sliding and cost.sliding.bytes_per_token and is_compressed) or settings.swa_full_tokens_ratio:
        return None
    ratio = max(1000 * cost.bytes_per_token // cost.sliding.bytes_per_token, 1) / 1000
    return ratio if ratio < cost.sliding.ratio else None


def _default_chunk(device: Device) -> int:
    if device.architecture == CPU:
        return 1024
    return 2048 if device.memory < 30 * GIB else 4096 if device.memory < 60 * GIB else 8192
