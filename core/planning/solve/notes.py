"""Notes that accompany a plan: what it assumed, which backends are untested, and which flags had no effect."""

from collections.abc import Iterator

from packaging.utils import canonicalize_name

from core.api import E4M3, Library
from core.plan import Plan
from core.planning.inputs.machine.host import parse_assumption
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.model.tensors import has_cache_scales
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.timings import Timings
from core.planning.inputs.tuning import Table
from core.planning.problems import Edit, Shortfall
from core.planning.settings import Settings, flag, given_settings
from core.planning.wording import suggestion


def checkpoint_notes(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[str]:
    """Yield notes on what was assumed or chosen while reading the target's and the draft's checkpoints."""
    yield from stored.metadata.notes
    if draft and stored.metadata.headers and not draft.metadata.headers:
        yield "the draft has no weight files, so its tensors are assumed from the config"
    for taken, other in stored.format_conflicts:
        both = f"the weight formats {taken} and {other} both match the checkpoint"
        yield f"{both}; {taken} is used, and --quantization {other} would choose the other"
    for taken, other in draft.format_conflicts if draft else ():
        if (taken, other) not in stored.format_conflicts:
            yield f"the weight formats {taken} and {other} both match the draft; {taken} is used"
    if not stored.metadata.headers and settings.load_format != "dummy":
        yield "there are no weight files, so tensor names, shapes and formats are assumed from the config"
    has_usable_scales = any(site.kv_scales for site in stored.description.attentions)
    if settings.kv_cache_dtype == E4M3 and has_cache_scales(stored.metadata.headers) and not has_usable_scales:
        yield "the checkpoint's KV scales are not applied: the cache holds values as they are, up to 448"


def draft_shortfalls(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[Shortfall]:
    """Yield a warning if the draft covers a shorter context than the target, and no flag has chosen one."""
    if draft and not settings.context_length and draft.description.max_context < stored.description.max_context:
        covered = draft.description.max_context
        message = f"the context is at most {covered} tokens, which is max_position_embeddings in the draft's config"
        yield Shortfall("draft context", message, (Edit.drop("speculative_algorithm"),))


def backend_notes(plan: Plan, settings: Settings, registry: Registry) -> Iterator[str]:
    """Yield notes on chosen backends that have never run on this device, and on flags left without effect."""
    chosen = {binding.id for binding in plan.bindings}
    used = [each for each in registry.backends if each.id in chosen]
    partly_tried = {each.id for each in used if plan.device in each.backend.has_run_on}
    untried = [each for each in plan.bindings if not each.has_run]
    if unproven := sorted(
        {f"{b.id} for {b.phase or b.weight_format}" if b.id in partly_tried else b.id for b in untried}
    ):
        yield f"never run on {plan.device}, so only the start-up probe vouches for them: {', '.join(unproven)}"
    for name in sorted(settings.options.keys() - {f.name for each in used for f in each.backend.flags}):
        yield f"{flag(name)} has no effect: its backend was not chosen"
    if (largest := settings.cuda_graph_max_bs) and largest not in plan.graph_batch_sizes:
        most = f"a step has at most {plan.max_sequences} requests"
        cause = most if plan.graph_batch_sizes else "there are no graphs for decoding"
        yield f"--cuda-graph-max-bs {largest} has no effect: {cause}"
    for name in sorted(chosen & set(settings.exclude_backend)):
        yield f"--exclude-backend {name} affects only auto, and another flag pins this backend"


def table_notes(plan: Plan, table: Table) -> Iterator[str]:
    """Yield a note if nothing in the tuning table applies to this plan."""
    timings = Timings(table.timings)
    if not (plan.tuning or any(timings.nearest(each.need) for each in plan.bindings)):
        yield "--tuning-table has no effect: it has no choice for any of these backends, and no timing of these shapes"


def unused_flag_notes(settings: Settings, stored: StoredModel) -> Iterator[str]:
    """Yield a note for each flag that has no effect on this model or in this combination."""
    model = stored.description
    if settings.ep_size > 1 and not model.experts:
        yield "--ep-size has no effect on a model without experts"
    if settings.enable_dp_attention and settings.dp_size == settings.attn_dp_size == 1:
        yield "--enable-dp-attention has no effect without --dp-size"
    if settings.revision and not stored.metadata.source.repo:
        yield "--revision has no effect on a folder"
    if not model.recurrents and given_settings(settings, ["mamba_ssm_dtype"]):
        yield "--mamba-ssm-dtype has no effect on a model without recurrent layers"
    if not any(site.window for site in model.attentions):
        for name in given_settings(settings, ["swa_full_tokens_ratio", "disable_hybrid_swa_memory"]):
            yield f"{flag(name)} has no effect on a model without sliding-window layers"
    sizing = ["max_mamba_cache_size", "mamba_full_memory_ratio", "mamba_track_interval"]
    if not model.recurrents:
        for name in given_settings(settings, sizing):
            yield f"{flag(name)} has no effect on a model without recurrent layers"
        return
    if settings.max_mamba_cache_size and settings.mamba_full_memory_ratio:
        yield "--mamba-full-memory-ratio has no effect, since --max-mamba-cache-size sets the number of slots"
    if settings.disable_radix_cache and given_settings(settings, ["mamba_track_interval"]):
        yield "--mamba-track-interval has no effect with --disable-radix-cache"


def unknown_name_notes(settings: Settings, registry: Registry) -> Iterator[str]:
    """Yield a note for each `--exclude-backend` or `--assume` that names no known backend or library."""
    ids = [each.id for each in registry.backends]
    for name in settings.exclude_backend:
        if name not in ids:
            kinds = " or ".join(each for each in ids if each.endswith(f":{name}"))
            hint = f" (did you mean {kinds}?)" if kinds else suggestion(name, ids)
            yield f"--exclude-backend {name} names no installed backend{hint}"
    libraries = {canonicalize_name(each.name) for each in registry.requirements if isinstance(each, Library)}
    for name in dict(map(parse_assumption, settings.assume)):
        if name not in libraries:
            yield f"--assume has no effect for {name}, which no backend asks for{suggestion(name, libraries)}"
