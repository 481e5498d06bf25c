"""Sizes the memory: the limits of a step, the KV pool that fits beside it, and the context that the pool can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from core.api import CPU, E4M3, UNQUANTIZED, dtype_bytes, picks_width
from core.api.models import ModelDescription
from core.plan import Binding, KVCost, MemoryPlan, SlidingPlan, most_graphed_tokens, most_verified_tokens
from core.planning.inputs.machine.hardware import GIB, MIB, Device
from core.planning.problems import Edit, Problem, Shortfall
from core.planning.settings import DEFAULT_SWA_RATIO, Settings
from core.planning.solve.features.towers import Towers
from core.planning.solve.sizing.host_tier import staging_bytes
from core.planning.solve.sizing.state_memory import bytes_per_slot, fit_state
from core.planning.wording import size

_CPU_POOL_BYTES = 2 * GIB
_CUDA_RUNTIME_BYTES = 1536 * MIB  # For the driver, the CUDA context, library handles, graphs, and slack.
_SAMPLER_BYTES_PER_LOGIT = 24  # Penalty and bias tables, and a step's copies of the logits.
_POOLED_SEQUENCES_FACTOR = 4  # Texts to embed are short, and need no sampler, so a step takes more of them.
_DEPENDABLE = 0.9  # The share of an estimated KV pool that start-up is sure to find.
_MEMORY_SETTINGS = (
    "max_total_tokens",
    "mem_fraction_static",
    "max_running_requests",
    "chunked_prefill_size",
    "page_size",
    "max_mamba_cache_size",
    "mamba_full_memory_ratio",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """The step limits, memory budget and KV pool size of one rank, with any problems and notes about memory."""

    context_length: int
    max_sequences: int
    chunk_size: int
    memory: MemoryPlan
    cost: KVCost
    tokens: int
    min_tokens: int
    max_tokens: int
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    pool_notes: tuple[str, ...] = ()
    """The notes, among `notes`, on the SWA ratio and the state slots, which all pipeline stages share."""
    shortfalls: tuple[Shortfall, ...] = ()


def fit_memory(
    model: ModelDescription,
    settings: Settings,
    device: Device,
    *,
    dtype: str,
    bindings: Sequence[Binding],
    weights: int,
    towers: Towers,
    bytes_per_token: Mapping[int, int],
    page_size: int,
    step_width: int,
    adaptive_drafts: bool,
    max_context: int,
    dp_groups: int,
    sharing: int,
    more_ranks: Sequence[Edit],
    prefill_graphs: bool,
    samples: bool = True,
    handed_on: int = 0,
    like: Sizes | None = None,
) -> Sizes:
    """Divide one rank's memory among weights, a step's reserve and the caches, and choose the context length.

    The DP-attention groups (`dp_groups`) divide the request and chunked-prefill limits among them, and `sharing` ranks
    divide one device's memory. `bytes_per_token` maps each sliding-window size, or 0 for full attention, to the KV
    bytes that a token takes in those layers. `more_ranks` holds the edits to suggest if memory is short.

    The last three arguments are for a pipeline stage: whether it samples, the bytes that it keeps for each token that
    passes between stages, and the sizes of the stage whose request limit, SWA ratio and state slots it must share.
    """
    device = replace(device, memory=device.memory // sharing)

    def whole_pages(tokens: float) -> int:
        return max(int(tokens), 0) // page_size * page_size

    def held_by_sequence(context: int) -> int:
        # A step writes up to `step_width` positions, starting no later than the last but one.
        return whole_pages(context + step_width - 1 + page_size - 1)

    on_gpu = device.architecture != CPU
    wanted = min(settings.context_length or (model.pooling and model.pooling.max_length) or max_context, max_context)
    usual_sequences = (256 if on_gpu else 32) * (_POOLED_SEQUENCES_FACTOR if model.pooling else 1)
    sequences = -(-(settings.max_running_requests or usual_sequences) // dp_groups)
    chunk = settings.chunked_prefill_size or _default_chunk(device)
    chunk = wanted if chunk == -1 else -(-chunk // dp_groups)
    notes: list[str] = []
    if model.is_encoder and chunk < wanted:
        chunk = wanted
        if settings.chunked_prefill_size:
            notes.append(f"--chunked-prefill-size is taken as {chunk}, since an encoder computes a text in one step")
    if model.pooling:  # No page outlives its text, so windows would free nothing.
        bytes_per_token = {0: sum(bytes_per_token.values())}
    # While one speculative step is in flight and the next is scheduled, either may turn out to keep a single token.
    cost = _cost(bytes_per_token, page_size, wanted, max(chunk, 2 * step_width), settings)
    if like and like.cost.sliding and cost.sliding:
        cost = structs.replace(cost, sliding=structs.replace(cost.sliding, ratio=like.cost.sliding.ratio))
    elif cost.sliding and (ratio := _balanced_ratio(model, cost, settings)):
        cost = structs.replace(cost, sliding=structs.replace(cost.sliding, ratio=ratio))
        notes.append(f"--swa-full-tokens-ratio is taken as {ratio:g}, so that windows get at most half the KV memory")
    rope = _rope_bytes(model, min(wanted, cost.tokens_within(device.memory - weights)))
    encoding = 2 * towers.activations(wanted) * dtype_bytes(dtype)  # The allocator keeps blocks of several shapes.
    beside = rope + encoding + (2 * staging_bytes(cost, bindings) if settings.enable_hierarchical_cache else 0)

    def decoded_by(sequences: int) -> int:
        whole = sequences * step_width
        return min(whole, most_verified_tokens(sequences)) if adaptive_drafts else whole

    def reserve_for(sequences: int) -> int:
        # Prefill graphs keep the activations of the largest one allocated.
        graphed = most_graphed_tokens(model, chunk + sequences) if prefill_graphs else 0
        sampled = 0 if model.pooling else decoded_by(sequences)
        step = _reserve(model, dtype, bindings, chunk + sampled + graphed, sampled * samples, dp_groups, on_gpu)
        return beside + step + handed_on * (chunk + sampled)

    static = device.memory * ((on_gpu and settings.mem_fraction_static) or 1) - weights
    slot_bytes = bytes_per_slot(bindings)
    shortfalls = [each for each in like.shortfalls if each.subject == "requests"] if like else []
    if like:
        shared = like.cost.state and structs.replace(like.cost.state, bytes_per_slot=slot_bytes)
        cost, sequences, notes = structs.replace(cost, state=shared), like.max_sequences, list(like.pool_notes)
    elif slot_bytes:

        def free_beside(running: int) -> float:
            return min(static, device.memory - weights - reserve_for(running))

        context_bytes = cost.size(held_by_sequence(wanted)) / _DEPENDABLE if settings.context_length else 0
        room = free_beside(sequences) - context_bytes
        fit = partial(fit_state, settings, slot_bytes, sequences, page_size, dp_groups, on_gpu=on_gpu, room=room)
        if on_gpu:  # If the slots let fewer requests run, a step needs less, which leaves more to divide.
            state = fit(budget=free_beside(fit(budget=free_beside(sequences)).sequences))
        else:
            state = fit(budget=min(free_beside(sequences), _CPU_POOL_BYTES / sharing))
        cost, sequences, notes = structs.replace(cost, state=state.plan), state.sequences, [*notes, *state.notes]
        shortfalls += [replace(each, edits=(*each.edits, *more_ranks)) for each in state.shortfalls]
    reserve, pool_notes = reserve_for(sequences), tuple(notes)

    ceiling = float("inf")
    if on_gpu and settings.mem_fraction_static:
        ceiling = cost.tokens_within(static - cost.state_bytes)
    elif not on_gpu and not settings.max_total_tokens:
        asked = held_by_sequence(wanted) if settings.context_length else 0
        ceiling = max(min(cost.tokens_within(_CPU_POOL_BYTES / sharing), sequences * held_by_sequence(wanted)), asked)
    if model.pooling and not settings.max_total_tokens:  # The pool holds one step's texts, or one long text.
        ceiling = min(ceiling, max(held_by_sequence(wanted), chunk + sequences * page_size))
    max_tokens = whole_pages(min(ceiling, settings.max_total_tokens or ceiling, 2**31 - 1 - page_size))
    tokens = min(max_tokens, cost.tokens_within(device.memory - weights - reserve - cost.state_bytes))

    # The pool is an estimate on a GPU, so a context that is chosen for the operator leaves some room for error.
    dependable = tokens if tokens == max_tokens else cost.tokens_within(_DEPENDABLE * cost.size(tokens))
    longest = dependable - step_width + 1
    if on_gpu and sharing > 1:  # Each rank would otherwise take all the memory that it finds free.
        tokens = max_tokens = dependable
    context, problems = wanted, []
    memory = MemoryPlan(total=device.memory, weights=weights, reserve=reserve)
    loosen = tuple(Edit.drop(name) for name in _MEMORY_SETTINGS if getattr(settings, name))
    # Every draft token of every request has its own logits, which for a wide tree can outweigh the model.
    draft_logits = _sampler_bytes(model, decoded_by(sequences) - sequences)
    crowded = sequences > 1 and tokens < max_tokens and draft_logits > cost.size(tokens) / 2
    if crowded:
        fewer = [Edit("max_running_requests", n * dp_groups) for n in (64, 16, 4, 1) if n < sequences]
        loosen = (*fewer, *(each for each in loosen if each.setting != "max_running_requests"))
    loosen += (Edit.drop("speculative_algorithm"),) if settings.speculative_algorithm else ()
    if any(each.kind == "lora" for each in bindings) and settings.max_loras_per_batch > 1:
        loosen += (Edit("max_loras_per_batch", settings.max_loras_per_batch // 2),)
    loosen += (Edit("swa_full_tokens_ratio", cost.sliding.ratio / 4),) if cost.sliding else ()
    if longest < 2:
        # Lighter weights come last, since they change the model's output.
        edits = (*loosen, *more_ranks, *_lighter_weights(dtype, bindings))
        problems.append(Problem(_out_of_memory_message(memory, device, settings, cost), edits))
    elif settings.context_length and held_by_sequence(wanted) > tokens:
        message = (
            f"a context of {wanted} tokens needs {size(cost.size(wanted))} of KV cache, but the pool "
            f"has memory for {tokens} tokens ({size(cost.size(tokens))})"
        )
        edits = (Edit("context_length", longest), *loosen, *more_ranks, Edit("kv_cache_dtype", E4M3))
        problems.append(Problem(message, edits))
    elif not settings.context_length and wanted > longest:
        context = longest
        hint = "" if on_gpu or settings.max_total_tokens else "; --context-length makes the pool larger"
        message = f"the context is {context} tokens, not the model's {wanted}, so that it fits the KV pool{hint}"
        # Asking for the context enlarges a CPU's pool, and on a GPU gives up the room for error.
        asking = (Edit("context_length", wanted),) if not on_gpu or held_by_sequence(wanted) <= tokens else ()
        narrower = (Edit("kv_cache_dtype", E4M3),) if on_gpu else ()
        shortfalls.append(
            Shortfall("context", message, (*asking, *loosen, *more_ranks[:1], *narrower, *more_ranks[1:]))
        )
    if crowded:
        held = f"the draft tokens of {sequences * dp_groups} requests reserve {size(draft_logits)}"
        notes.append(f"{held}; a lower --max-running-requests leaves more for the KV cache")
    if settings.max_total_tokens and tokens < whole_pages(settings.max_total_tokens):
        notes.append(f"--max-total-tokens is {settings.max_total_tokens}, but there is memory for {tokens}")
    if settings.mem_fraction_static and not on_gpu:
        notes.append("--mem-fraction-static has no effect on a CPU; --max-total-tokens sets the pool")
    return Sizes(
        context_length=context,
        max_sequences=sequences,
        chunk_size=chunk,
        memory=memory,
        cost=cost,
        tokens=tokens,
        min_tokens=held_by_sequence(context),
        max_tokens=max_tokens if on_gpu else tokens,
        problems=tuple(problems),
        notes=tuple(notes),
        pool_notes=pool_notes,
        shortfalls=tuple(shortfalls),
    )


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


def _lighter_weights(dtype: str, bindings: Sequence[Binding]) -> tuple[Edit, ...]:
    if dtype == "float32":
        return (Edit("dtype", "bfloat16"),)
    return (Edit("quantization", "fp8"),) if all(b.weight_format in (None, UNQUANTIZED) for b in bindings) else ()


def _default_chunk(device: Device) -> int:
    if device.architecture == CPU:
        return 1024
    return 2048 if device.memory < 30 * GIB else 4096 if device.memory < 60 * GIB else 8192


def _rope_bytes(model: ModelDescription, positions: int) -> int:
    """Return the size of the RoPE tables: one of float32 sines and cosines for each kind of attention layer."""
    widths = {(site.window, site.compress_ratio > 0): site.rope_dim or site.head_dim for site in model.attentions}
    return positions * sum(widths.values()) * dtype_bytes("float32")


def _sampler_bytes(model: ModelDescription, rows: int) -> int:
    return rows * model.vocab_size * _SAMPLER_BYTES_PER_LOGIT


def _reserve(
    model: ModelDescription,
    dtype: str,
    bindings: Sequence[Binding],
    tokens: int,
    sampled: int,
    dp_groups: int,
    on_gpu: bool,
) -> int:
    """Estimate the bytes that a step needs besides weights and KV cache: activations, logits, workspaces and CUDA."""
    widths = [site.matrix.rows + site.matrix.columns for site in model.linears if site.layer is not None]
    widest = max(
        widths + [dp_groups * site.router.top_k * (site.down.rows + site.down.columns) for site in model.experts]
    )
    # The allocator keeps blocks of several shapes, so a step holds about twice its widest layer.
    activations = tokens * (2 * widest + 4 * model.hidden_size) * dtype_bytes(dtype)
    if topk := max(site.index_topk * site.reuses_picks for site in model.attentions):
        activations += tokens * picks_width(topk) * dtype_bytes("int32")
    sampler = _sampler_bytes(model, sampled)
    workspaces = sum(binding.workspace_bytes for binding in bindings)
    return activations + sampler + workspaces + (_CUDA_RUNTIME_BYTES if on_gpu else 0)


def _out_of_memory_message(memory: MemoryPlan, device: Device, settings: Settings, cost: KVCost) -> str:
    page_size = cost.page_size
    if settings.max_total_tokens and settings.max_total_tokens < max(page_size, 2):
        return f"--max-total-tokens {settings.max_total_tokens} holds no request in pages of {page_size} tokens"
    fraction = settings.mem_fraction_static
    limit = f", of which --mem-fraction-static allows {size(fraction * memory.total)}" if fraction else ""
    state = f", recurrent state {size(cost.state_bytes)}" if cost.state else ""
    return (
        f"the model does not fit in memory: weights take {size(memory.weights)}{state} and a step "
        f"{size(memory.reserve)}, and the {device.name} has {size(memory.total)}{limit}"
    )
