"""The pure function from what is known to a Plan, or to all of its problems at once."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from packaging.utils import canonicalize_name

from core.api import CPU, E4M3, UNQUANTIZED, AttentionNeed, Library, Role, SpeculativeNeed, WeightFormat
from core.description import ModelDescription
from core.plan import Binding, DraftPlan, FormatPlan, KVPlan, Plan, SpeculationPlan, WeightsPlan
from core.planning import memory
from core.planning.demands import Served, alternatives
from core.planning.host import Host, parse_assumption
from core.planning.layout import arrange, more_ranks, other_splits
from core.planning.negotiation import negotiate
from core.planning.problems import Edit, Problem
from core.planning.providers import uncacheable
from core.planning.registry import Registry
from core.planning.settings import Settings, flag, suggestion
from core.planning.sharding import shard, split_faults
from core.planning.speculation import wish_for
from core.planning.stored import StoredModel, quantized_at_load
from core.planning.tensors import has_cache_scales, weight_bytes
from core.planning.towers import choose_towers

_DTYPE_SPELLINGS = {"float": "float32", "half": "float16"}


@dataclass(frozen=True, slots=True)
class Outcome:
    plan: Plan | None
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]


def make_plan(
    settings: Settings, stored: StoredModel, draft: StoredModel | None, registry: Registry, host: Host
) -> Outcome:
    host, model = host.assuming(settings.assume), stored.description
    device = host.device.architecture
    dtype = _dtype(settings, stored, device)
    formats, format_problems = _formats(settings, stored, registry)
    if absent := uncacheable(model, registry):
        others = (*stored.problems, *_unmet_wishes(settings, stored, None), *format_problems)
        return Outcome(None, (*absent, *others), registry.failures)
    wish = wish_for(settings, draft, registry, device, dtype)
    ranks, draft = arrange(settings, host), wish.draft
    served, weights, unsplittable = [], [], []
    roles: list[tuple[Role, StoredModel, Mapping[str, WeightFormat]]] = [("target", stored, formats)]
    for role, whole, in_memory in roles + ([("draft", draft, draft.formats)] if draft else []):
        served.append(Served(role, shard(whole.description, ranks.layout), in_memory))
        weights.append(_weights(settings, whole, served[-1], dtype))
        faults = split_faults(whole.description, in_memory, ranks.layout)
        where = f"--tp-size {settings.tp_size} cannot split the {role}"
        unsplittable += [Problem(f"{where}: {fault}", other_splits(settings)) for fault in faults]
    model = served[0].model
    demands = alternatives(served, wish.need, ranks.layout.ep, device, dtype, settings, registry)
    stack = negotiate(demands, settings, registry, host)

    models = {each.role: each.model for each in served}
    caches = [
        (each.need, len(models[each.role].storing(each.sites)))
        for each in stack.demands
        if isinstance(each.need, AttentionNeed) and each.need.phase == "prefill"
    ]
    shared, step_width = caches[0][0], wish.need.width if wish.need else 1
    bytes_per_token: Counter[int] = Counter()
    for need, layers in caches:
        bytes_per_token[need.window] += registry.layouts[need.kv_layout].bytes_per_token(need) * layers
    towers = choose_towers(settings, stored, host, dtype)
    sizes = memory.fit(
        model,
        settings,
        host.device,
        dtype=dtype,
        bindings=stack.bindings,
        weights=sum(each.size for each in weights) + towers.size,
        bytes_per_token=bytes_per_token,
        page_size=shared.page_size,
        step_width=step_width,
        max_context=min(each.model.max_context for each in served),
        groups=ranks.layout.attention_dp,
        sharing=ranks.sharing,
        more_ranks=more_ranks(settings, host),
    )
    problems = (*stored.problems, *_unmet_wishes(settings, stored, draft), *format_problems, *wish.problems)
    problems += (*ranks.problems, *unsplittable, *stack.problems, *towers.problems, *sizes.problems)
    notes = [*registry.failures, *host.notes, *_checkpoint_notes(settings, stored, draft), *wish.notes, *stack.notes]
    notes += [*ranks.notes, *towers.notes, *_unknown_names(settings, registry), *_idle_flags(settings, model)]
    if problems:
        return Outcome(None, problems, tuple(notes))

    graph_batch_sizes, graph_notes = _graphs(settings, stack.bindings, sizes.max_sequences, device)
    plan = Plan(
        model=model,
        weights=replace(weights[0], size=weights[0].size + towers.size),
        towers=towers.loaded,
        speculation=_speculation(stack.bindings, DraftPlan(served[1].model, weights[1]) if draft else None),
        device=device,
        layout=ranks.layout,
        node=ranks.node,
        libraries=_libraries(stack.bindings, registry, host),
        dtype=dtype,
        bindings=stack.bindings,
        options={name: each.default for name, each in registry.flags.items()} | settings.options,
        kv=KVPlan(
            dtype=shared.kv_dtype,
            layout=shared.kv_layout,
            factories={need.kv_layout: registry.layouts[need.kv_layout].factory for need, _ in caches},
            page_size=shared.page_size,
            bytes_per_token=sizes.cost.bytes_per_token,
            sliding=sizes.cost.sliding,
            tokens=sizes.tokens,
            min_tokens=sizes.min_tokens,
            max_tokens=sizes.max_tokens,
        ),
        memory=sizes.memory,
        context_length=sizes.context_length,
        max_sequences=sizes.max_sequences,
        chunk_size=sizes.chunk_size,
        step_width=step_width,
        graph_batch_sizes=graph_batch_sizes,
        # A CPU step ends before the call that starts it returns: there is nothing to overlap with.
        overlap=device != CPU and not settings.disable_overlap_schedule,
        prefix_cache=not settings.disable_radix_cache,
        fused_ops=device != CPU,
        seed=settings.random_seed,
    )
    notes += [*sizes.notes, *graph_notes, *_backend_notes(plan, settings, registry)]
    return Outcome(plan, (), tuple(notes))


def _weights(settings: Settings, stored: StoredModel, served: Served, dtype: str) -> WeightsPlan:
    formats = served.formats
    return WeightsPlan(
        source=stored.metadata.source,
        files=stored.metadata.files,
        dummy=settings.load_format == "dummy",
        formats={f.name: FormatPlan(f.name, tuple(f.tensors), f.dequantize, f.quantize) for f in formats.values()},
        site_formats={site: each.name for site, each in formats.items()},
        quantize_at_load=formats is not stored.formats,
        size=weight_bytes(served.model, formats, dtype),
    )


def _speculation(bindings: Sequence[Binding], draft: DraftPlan | None) -> SpeculationPlan | None:
    for worker in bindings:
        if isinstance(worker.need, SpeculativeNeed):
            exact = any(each.graph != "device_lengths" for each in bindings if each.phase in ("decode", "verify"))
            return SpeculationPlan(need=worker.need, factory=worker.factory, draft=draft, host_planned=exact)
    return None


def _libraries(bindings: Sequence[Binding], registry: Registry, host: Host) -> dict[str, str]:
    chosen = [each for each in registry.backends if each.id in {binding.id for binding in bindings}]
    required = [need.name for each in chosen for need in each.backend.requires if isinstance(need, Library)]
    names = sorted({"torch", *required, *(each.plugin for each in chosen)})
    return {name: str(version) for name in names if (version := host.version(name))}


def _dtype(settings: Settings, stored: StoredModel, device: str) -> str:
    if settings.dtype != "auto":
        return _DTYPE_SPELLINGS.get(settings.dtype, settings.dtype)
    keeps_float16 = stored.dtype == "float16" and not stored.description.overflows_float16
    return "float32" if device == CPU else "float16" if keeps_float16 else "bfloat16"


def _formats(
    settings: Settings, stored: StoredModel, registry: Registry
) -> tuple[Mapping[str, WeightFormat], list[Problem]]:
    """Each site's format in memory, which is the stored one unless `--quantization` makes another."""
    wanted, found = settings.quantization, {each.name: each for each in stored.formats.values()}
    quantized = [each for each in found.values() if each.name != UNQUANTIZED]
    if wanted is None or any(wanted in {each.name, *each.spellings} for each in quantized or found.values()):
        return stored.formats, []
    makers = {each.made_at_load_for: each for each in registry.formats.values() if each.made_at_load_for}
    if wanted in makers and not quantized:
        return quantized_at_load(stored, makers[wanted]), []
    message = f"--quantization is {wanted}, but the checkpoint's weights are {' and '.join(sorted(found))}"
    hint = "" if quantized else f", and only {', '.join(makers)} can be made while they load"
    return stored.formats, [Problem(message + hint, (Edit.drop("quantization"),))]


def _unmet_wishes(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[Problem]:
    if stored.description.overflows_float16:
        for name in ("dtype", "kv_cache_dtype"):
            if getattr(settings, name) in ("half", "float16"):
                message = f"{flag(name)} is float16, which this model's activations overflow; bfloat16 holds them"
                yield Problem(message, (Edit(name, "bfloat16"),))
    covered = stored.description.max_context
    if settings.context_length and settings.context_length > covered:
        yield Problem(
            f"--context-length is {settings.context_length}, but the model's rope covers {covered} positions; "
            "a longer context needs rope_scaling, in its config or in --json-model-override-args",
            (Edit("context_length", covered),),
        )
    elif draft and (settings.context_length or 0) > (covered := draft.description.max_context):
        yield Problem(
            f"--context-length is {settings.context_length}, but the draft covers {covered} positions",
            (Edit("context_length", covered), Edit.drop("speculative_algorithm")),
        )


def _graphs(
    settings: Settings, bindings: Sequence[Binding], max_sequences: int, device: str
) -> tuple[tuple[int, ...], list[str]]:
    if device == CPU or settings.disable_cuda_graph:
        return (), []
    if settings.dist_backend == "gloo":
        return (), ["decoding runs without CUDA graphs, which cannot capture Gloo's collectives"]
    # Between the passes of a speculative cycle, the host has no chance to plan.
    capturable = {"device_lengths"} if settings.speculative_algorithm else {"device_lengths", "host_planned"}
    if blockers := sorted({each.id for each in bindings if each.graph not in capturable and each.phase != "prefill"}):
        return (), [f"decoding runs without CUDA graphs, which cannot capture {' or '.join(blockers)}"]
    largest = min(settings.cuda_graph_max_bs or max_sequences, max_sequences)
    ladder = [1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, largest, 64)]
    return (*(size for size in ladder if size < largest), largest), []


def _checkpoint_notes(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[str]:
    if draft and not settings.context_length and draft.description.max_context < stored.description.max_context:
        covered = draft.description.max_context
        yield f"the context is at most {covered} tokens, which is max_position_embeddings in the draft's config"
    if draft and stored.metadata.headers and not draft.metadata.headers:
        yield "the draft has no weight files, so its tensors are assumed from the config"
    if not stored.metadata.headers and settings.load_format != "dummy":
        yield "there are no weight files, so tensor names, shapes and formats are assumed from the config"
    if settings.kv_cache_dtype == E4M3 and has_cache_scales(stored.metadata.headers):
        yield "the checkpoint's KV scales are not applied: the cache holds values as they are, up to 448"


def _backend_notes(plan: Plan, settings: Settings, registry: Registry) -> Iterator[str]:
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
    for name in sorted(chosen & set(settings.exclude_backend)):
        yield f"--exclude-backend {name} binds only auto, and another flag pins this backend"


def _idle_flags(settings: Settings, model: ModelDescription) -> Iterator[str]:
    if settings.ep_size > 1 and not model.experts:
        yield "--ep-size has no effect on a model without experts"


def _unknown_names(settings: Settings, registry: Registry) -> Iterator[str]:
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
