"""Says what follows if the KV pool is too small: a refusal or a shorter context, with the edits that might help."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from core.api import CPU, E4M3, UNQUANTIZED
from core.plan import Binding, KVCost, MemoryPlan
from core.planning.inputs.machine.hardware import Device
from core.planning.problems import Edit, Problem, Shortfall
from core.planning.settings import Settings
from core.planning.solve.sizing.demand import Demand, Sizes
from core.planning.solve.sizing.reserve import sampler_bytes
from core.planning.wording import size

_MEMORY_SETTINGS = (
    "max_total_tokens",
    "mem_fraction_static",
    "max_running_requests",
    "chunked_prefill_size",
    "page_size",
    "max_mamba_cache_size",
    "mamba_full_memory_ratio",
)


def with_shortages(
    sizes: Sizes, longest: int, demand: Demand, settings: Settings, device: Device, more_ranks: Sequence[Edit]
) -> Sizes:
    """Refuse or shorten a context above `longest`, and add notes on the pool. `more_ranks` are edits that add GPUs."""
    wanted, tokens, cost, on_gpu = sizes.context_length, sizes.tokens, sizes.cost, device.architecture != CPU
    fits = demand.held_by_sequence(wanted) <= tokens
    loosen = tuple(_loosening_edits(sizes, demand, settings))
    sizes = replace(sizes, notes=(*sizes.notes, *_notes(sizes, demand, settings, on_gpu)))
    if longest < 2:
        # Lighter weights come last, since they change the model's output.
        edits = (*loosen, *more_ranks, *_lighter_weights(demand.dtype, demand.bindings))
        return replace(sizes, problems=(Problem(_out_of_memory_message(sizes.memory, device, settings, cost), edits),))
    if settings.context_length and not fits:
        message = (
            f"a context of {wanted} tokens needs {size(cost.size(wanted))} of KV cache, but the pool "
            f"has memory for {tokens} tokens ({size(cost.size(tokens))})"
        )
        edits = (Edit("context_length", longest), *loosen, *more_ranks, Edit("kv_cache_dtype", E4M3))
        return replace(sizes, problems=(Problem(message, edits),))
    if settings.context_length or wanted <= longest:
        return sizes
    hint = "" if on_gpu or settings.max_total_tokens else "; --context-length makes the pool larger"
    message = f"the context is {longest} tokens, not the model's {wanted}, so that it fits the KV pool{hint}"
    # Asking for the context enlarges a CPU's pool, and on a GPU gives up the room for error.
    asking = (Edit("context_length", wanted),) if not on_gpu or fits else ()
    narrower = (Edit("kv_cache_dtype", E4M3),) if on_gpu else ()
    cut = Shortfall("context", message, (*asking, *loosen, *more_ranks[:1], *narrower, *more_ranks[1:]))
    return replace(
        sizes, context_length=longest, min_tokens=demand.held_by_sequence(longest), shortfalls=(*sizes.shortfalls, cut)
    )


def _crowding_draft_logits(sizes: Sizes, demand: Demand) -> int:
    """Return the bytes of the draft tokens' logits if they crowd out the KV pool, as a wide tree's can, or else 0."""
    sequences = sizes.max_sequences
    logits = sampler_bytes(demand.model, demand.decoded_by(sequences) - sequences)
    is_crowded = sequences > 1 and sizes.tokens < sizes.max_tokens and logits > sizes.cost.size(sizes.tokens) / 2
    return logits if is_crowded else 0


def _loosening_edits(sizes: Sizes, demand: Demand, settings: Settings) -> Iterator[Edit]:
    """Yield the edits that might leave more for the KV pool on the same GPUs."""
    given = [name for name in _MEMORY_SETTINGS if getattr(settings, name)]
    if _crowding_draft_logits(sizes, demand):
        yield from (
            Edit("max_running_requests", n * demand.dp_groups) for n in (64, 16, 4, 1) if n < sizes.max_sequences
        )
        given = [name for name in given if name != "max_running_requests"]
    yield from map(Edit.drop, given)
    if settings.speculative_algorithm:
        yield Edit.drop("speculative_algorithm")
    if any(each.kind == "lora" for each in demand.bindings) and settings.max_loras_per_batch > 1:
        yield Edit("max_loras_per_batch", settings.max_loras_per_batch // 2)
    if sizes.cost.sliding:
        yield Edit("swa_full_tokens_ratio", sizes.cost.sliding.ratio / 4)


def _notes(sizes: Sizes, demand: Demand, settings: Settings, on_gpu: bool) -> Iterator[str]:
    if logits := _crowding_draft_logits(sizes, demand):
        held = f"the draft tokens of {sizes.max_sequences * demand.dp_groups} requests reserve {size(logits)}"
        yield f"{held}; a lower --max-running-requests leaves more for the KV cache"
    if settings.max_total_tokens and sizes.tokens < demand.whole_pages(settings.max_total_tokens):
        yield f"--max-total-tokens is {settings.max_total_tokens}, but there is memory for {sizes.tokens}"
    if settings.mem_fraction_static and not on_gpu:
        yield "--mem-fraction-static has no effect on a CPU; --max-total-tokens sets the pool"


def _lighter_weights(dtype: str, bindings: Sequence[Binding]) -> tuple[Edit, ...]:
    if dtype == "float32":
        return (Edit("dtype", "bfloat16"),)
    return (Edit("quantization", "fp8"),) if all(b.weight_format in (None, UNQUANTIZED) for b in bindings) else ()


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
