"""`make_plan`, the pure function that combines every planning decision into a `Plan`, or into a list of problems."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

from msgspec.structs import replace

from core.api import CPU, E4M3, UNQUANTIZED, AttentionNeed, SpeculativeNeed, WeightFormat
from core.api.models import ModelDescription
from core.plan import Binding, DraftPlan, KVPlan, Layout, Plan, SpeculationPlan
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import missing_kv_layout_problems
from core.planning.inputs.timings import Timings
from core.planning.inputs.tuning import Table, built_in_timings
from core.planning.problems import Edit, Problem, Shortfall
from core.planning.settings import Settings, flag
from core.planning.solve.backends.buffers import negotiate_with_buffers
from core.planning.solve.backends.graphs import choose_graphs
from core.planning.solve.backends.matching import Matcher
from core.planning.solve.backends.negotiation import Stack, negotiate
from core.planning.solve.backends.site_groups import GroupedModel, SiteGroup, groups_per_cache_config
from core.planning.solve.features.determinism import determinism_notes, determinism_problems
from core.planning.solve.features.disaggregation import choose_disaggregation
from core.planning.solve.features.dispatch import choose_dispatch
from core.planning.solve.features.lora import ReadAdapter, choose_lora
from core.planning.solve.features.pooling import pooling_notes, pooling_problems
from core.planning.solve.features.speculation import choose_adaptive, requested_speculation
from core.planning.solve.features.towers import choose_towers
from core.planning.solve.notes import (
    backend_notes,
    checkpoint_notes,
    draft_shortfalls,
    table_notes,
    unknown_name_notes,
    unused_flag_notes,
)
from core.planning.solve.ranks.parallelism import choose_parallelism, more_ranks, other_parallel_sizes
from core.planning.solve.shard_cache import ModelShard, ShardCache
from core.planning.solve.sizing.host_tier import choose_host_tier
from core.planning.solve.sizing.memory import fit_memory
from core.planning.solve.sizing.padding import padding_bytes
from core.planning.solve.sizing.stages import PipelineChoice, fit_stages

_DTYPE_SPELLINGS = {"float": "float32", "half": "float16"}


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one planning attempt: a plan or its problems, before any search for fixes."""

    plan: Plan | None
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    groups: Sequence[SiteGroup] = ()
    """The site groups of the stack that was chosen, or of the one that came closest."""
    timings: Timings = field(default_factory=Timings)
    stored: StoredModel | None = None
    """The target as its checkpoint stores it, if there is a plan."""
    shortfalls: tuple[Shortfall, ...] = ()


def make_plan(
    settings: Settings,
    stored: StoredModel,
    draft: StoredModel | None,
    table: Table | None,
    matcher: Matcher,
    shard_cache: ShardCache,
    read_adapter: ReadAdapter,
) -> Outcome:
    """Build a Plan, or list every problem. `matcher` and `shard_cache` cache results across candidate fixes."""
    registry, host, model = matcher.registry, matcher.host, stored.description
    if any(each.comes_first for each in stored.problems):
        # The size of weights in an unknown format is unknown too, so nothing is said about memory or kernels.
        return Outcome(None, (*stored.problems, *_model_limit_problems(settings, stored, None)), registry.failures)
    if unsupported := tuple(pooling_problems(settings, model)):
        return Outcome(None, (*stored.problems, *unsupported), registry.failures)
    device = host.device.architecture
    dtype = _dtype(settings, stored, device)
    load_time_format, format_problems = _load_time_format(settings, stored, registry)
    if absent := missing_kv_layout_problems(model, registry):
        others = (*stored.problems, *_model_limit_problems(settings, stored, None), *format_problems)
        return Outcome(None, (*absent, *others), registry.failures)
    speculation = requested_speculation(settings, draft, registry, device, dtype)
    ranks, draft = choose_parallelism(settings, host), speculation.draft
    dispatch = choose_dispatch(settings, ranks.layout, model, draft.description if draft else None)
    ranks = dataclasses.replace(ranks, layout=dispatch.layout)

    def shards_under(layout: Layout) -> list[ModelShard]:
        dummy = settings.load_format == "dummy"
        target = shard_cache.get("target", stored, load_time_format, layout, dtype, dummy)
        return [target, shard_cache.get("draft", draft, None, layout, dtype, dummy)] if draft else [target]

    shards = shards_under(ranks.layout)
    grouped, weights = [each.grouped for each in shards], [each.weights for each in shards]
    model = grouped[0].model
    unsplittable = [_sharding_problem(settings, each, dispatch.undo) for each in shards if each.errors][:1]
    # If the TP split is invalid, negotiate on unsharded shapes, to avoid reporting spurious backend errors.
    shapes = shards_under(replace(ranks.layout, tp=1, ep=1, attention_dp=1)) if unsplittable else shards
    timings = Timings(table.timings if table else (), built_in_timings(device))
    lora = choose_lora(settings, stored.description, shapes[0].grouped.model, read_adapter, device, dtype)
    stack = _negotiate(
        [dispatch.applied_to(each.grouped) for each in shapes],
        speculation.need,
        lora.groups,
        dtype,
        settings,
        matcher,
        timings,
    )

    caches = _caches(grouped, stack.groups)
    shared, step_width = caches[0][0], speculation.need.width if speculation.need else 1
    towers = choose_towers(settings, stored, host, dtype)
    graphs = choose_graphs(settings, stack.bindings, ranks.layout, device)
    padding = sum(padding_bytes(each.grouped, each.weights, stack.bindings, dtype) for each in shards)
    adaptive, adaptive_notes = choose_adaptive(settings, stack.bindings, registry, device)
    fit = partial(
        fit_memory,
        model,
        settings,
        host.device,
        dtype=dtype,
        bindings=stack.bindings,
        weights=sum(each.size for each in weights) + padding + towers.size + lora.size,
        towers=towers,
        bytes_per_token=_bytes_per_token(caches, registry),
        page_size=shared.page_size,
        step_width=step_width,
        adaptive_drafts=adaptive,
        max_context=min(each.model.max_context for each in grouped),
        dp_groups=ranks.layout.attention_dp,
        sharing=ranks.sharing,
        more_ranks=more_ranks(settings, host),
        prefill_graphs=graphs.prefill,
    )

    def kv_bytes(part: ModelDescription) -> Counter[int]:
        return _bytes_per_token(_caches([dataclasses.replace(grouped[0], model=part)], stack.groups), registry)

    pipeline = (
        fit_stages(
            fit, settings, model, weights[0], dtype=dtype, bindings=stack.bindings, towers=towers, kv_bytes=kv_bytes
        )
        if ranks.layout.pp > 1
        else PipelineChoice(fit())
    )
    sizes = pipeline.sizes
    caching, cost = pipeline.largest_cache(model, stack.bindings)
    host_tier = choose_host_tier(settings, host, ranks.layout, caching, sizes.memory, cost, sizes.tokens)
    disaggregation = choose_disaggregation(settings, registry, host)
    problems = (
        *stored.problems,
        *_model_limit_problems(settings, stored, draft),
        *format_problems,
        *speculation.problems,
        *lora.problems,
        *dispatch.problems,
        *disaggregation.problems,
    )
    problems += (
        *ranks.problems,
        *pipeline.problems,
        *unsplittable,
        *stack.problems,
        *towers.problems,
        *sizes.problems,
        *host_tier.problems,
    )
    problems += (*towers.chunk_problems(model, sizes.chunk_size, sizes.context_length, ranks.layout.attention_dp),)
    problems += (*determinism_problems(settings, model, stack.bindings, towers.loaded),)
    problems += (*table.problems_on(host.device),) if table else ()
    notes = [
        *registry.failures,
        *host.notes,
        *checkpoint_notes(settings, stored, draft),
        *speculation.notes,
        *adaptive_notes,
        *lora.notes,
        *disaggregation.notes,
        *stack.notes,
    ]
    notes += [
        *ranks.notes,
        *dispatch.notes,
        *towers.notes,
        *unknown_name_notes(settings, registry),
        *unused_flag_notes(settings, stored),
        *pooling_notes(settings, model),
    ]
    if problems:
        return Outcome(None, problems, tuple(notes), stack.groups, timings)

    # A table's tiles are each the fastest for one size of step, and need not round alike.
    table = None if settings.enable_deterministic_inference else table
    plan = Plan(
        model=model,
        weights=replace(weights[0], size=weights[0].size + towers.size),
        towers=towers.loaded,
        speculation=_speculation_plan(
            stack.bindings, DraftPlan(grouped[1].model, weights[1]) if draft else None, adaptive, speculation.token_map
        ),
        device=device,
        layout=ranks.layout,
        node=ranks.node,
        libraries=host.versions_of(name for each in stack.bindings for name in (each.plugin, *each.libraries)),
        dtype=dtype,
        bindings=stack.bindings,
        options={name: each.default for name, each in registry.flags.items()} | settings.options,
        tuning=table.choices_for(stack.bindings) if table else (),
        kv=KVPlan(
            dtype=shared.kv_dtype,
            layout=shared.kv_layout,
            factories={need.kv_layout: registry.layouts[need.kv_layout].factory for need, _ in caches},
            page_size=shared.page_size,
            bytes_per_token=sizes.cost.bytes_per_token,
            sliding=sizes.cost.sliding,
            state=sizes.cost.state,
            host=host_tier.plan,
            tokens=sizes.tokens,
            min_tokens=sizes.min_tokens,
            max_tokens=sizes.max_tokens,
        ),
        memory=sizes.memory,
        context_length=sizes.context_length,
        max_sequences=sizes.max_sequences,
        chunk_size=sizes.chunk_size,
        step_width=step_width,
        graph_batch_sizes=() if model.pooling else graphs.batch_sizes(settings, sizes.max_sequences),
        prefill_graphs=graphs.prefill,
        # A CPU step ends before the call that starts it returns: there is nothing to overlap with.
        # Nor is there in a pipeline over Gloo, whose hosts wait for each transfer.
        overlap=device != CPU
        and not (settings.disable_overlap_schedule or (pipeline.stages and ranks.layout.collectives == "gloo")),
        prefix_cache=not (settings.disable_radix_cache or model.pooling),
        fused_ops=device != CPU,
        seed=settings.random_seed,
        memory_saver=settings.enable_memory_saver,
        lora=lora.plan,
        deterministic=settings.enable_deterministic_inference,
        stages=pipeline.stages,
        disaggregation=disaggregation.plan,
    )
    plan = pipeline.with_fullest_weights(plan)
    notes += [*sizes.notes, *host_tier.notes, *backend_notes(plan, settings, registry)]
    notes += determinism_notes(settings)
    notes += table_notes(plan, table) if table else ()
    shortfalls = (*draft_shortfalls(settings, stored, draft), *sizes.shortfalls, *graphs.shortfalls)
    return Outcome(plan, (), tuple(notes), stack.groups, timings, stored, shortfalls)


def _negotiate(
    models: Sequence[GroupedModel],
    speculative: SpeculativeNeed | None,
    lora: Sequence[SiteGroup],
    dtype: str,
    settings: Settings,
    matcher: Matcher,
    timings: Timings,
) -> Stack:
    """Choose backends that apply a checkpoint's KV scales to an FP8 cache or, if there are none, do without them."""

    def stack(kv_scaled: bool) -> Stack:
        device, registry = matcher.host.device.architecture, matcher.registry
        configs = groups_per_cache_config(models, speculative, device, dtype, settings, registry, kv_scaled)
        choose = partial(negotiate, settings=settings, matcher=matcher, timings=timings)
        return negotiate_with_buffers(choose, [[*groups, *lora] for groups in configs], settings, registry)

    has_scales = any(site.kv_scales for each in models for site in each.model.attentions)
    if not (has_scales and settings.kv_cache_dtype == E4M3):
        return stack(False)
    if not (scaled := stack(True)).problems:
        return scaled
    unscaled = stack(False)
    note = (
        "the attention backend cannot apply the checkpoint's KV scales: the cache holds values as they are, up to 448"
    )
    return unscaled if unscaled.problems else dataclasses.replace(unscaled, notes=(*unscaled.notes, note))


def _sharding_problem(settings: Settings, shard: ModelShard, undo_dispatch: Sequence[Edit]) -> Problem:
    lead, errors = f"--tp-size {settings.tp_size} cannot split the {shard.grouped.role}:", list(shard.errors)
    of_experts = all(shard.errors.values())
    edits = (*(undo_dispatch if of_experts else ()), *other_parallel_sizes(settings, of_experts and not undo_dispatch))
    return Problem(f"{lead} {'; '.join(errors)}", edits, ("", lead, *errors))


def _caches(grouped: Sequence[GroupedModel], groups: Sequence[SiteGroup]) -> list[tuple[AttentionNeed, int]]:
    """Return each distinct KV cache need on one rank, with the number of layers that store such a cache."""
    caches: list[tuple[AttentionNeed, int]] = []
    for each, group in product(grouped, groups):
        need = group.need
        if isinstance(need, AttentionNeed) and (group.role, need.phase) == (each.role, each.model.first_phase):
            heads = next((site.kv_heads for site in each.model.attentions if site.name in group.sites), 0)
            caches += Counter(each.model.cache_needs(group.sites, replace(need, kv_heads=heads)).values()).items()
    return caches


def _bytes_per_token(caches: Sequence[tuple[AttentionNeed, int]], registry: Registry) -> Counter[int]:
    """Return the KV bytes that a token takes in the caches of each retention."""
    counts: Counter[int] = Counter()
    for need, layers in caches:
        counts[need.retention] += registry.layouts[need.kv_layout].bytes_per_token(need) * layers
    return counts


def _speculation_plan(
    bindings: Sequence[Binding], draft: DraftPlan | None, adaptive: bool, token_map: str | None
) -> SpeculationPlan | None:
    for worker in bindings:
        if isinstance(worker.need, SpeculativeNeed):
            exact = any(each.graph != "device_lengths" for each in bindings if each.phase in ("decode", "verify"))
            return SpeculationPlan(
                need=worker.need,
                factory=worker.factory,
                draft=draft,
                host_planned=exact,
                adaptive=adaptive,
                token_map=token_map,
            )
    return None


def _dtype(settings: Settings, stored: StoredModel, device: str) -> str:
    if settings.dtype != "auto":
        return _DTYPE_SPELLINGS.get(settings.dtype, settings.dtype)
    # An encoder's activations are small, and the three more bits of float16 show in its embeddings.
    suits_float16 = stored.dtype == "float16" or (stored.description.is_encoder and stored.dtype != "bfloat16")
    keeps_float16 = suits_float16 and not stored.description.overflows_float16
    return "float32" if device == CPU else "float16" if keeps_float16 else "bfloat16"


def _load_time_format(
    settings: Settings, stored: StoredModel, registry: Registry
) -> tuple[WeightFormat | None, list[Problem]]:
    """Return the format that `--quantization` converts weights to as they load, and any problem with that flag.

    The format is None if the flag is absent, is refused, or just names the format that the checkpoint already has.
    """
    wanted, found = settings.quantization, {each.name: each for each in stored.formats.values()}
    quantized = [each for each in found.values() if each.name != UNQUANTIZED]
    if wanted is None or any(wanted in {each.name, *each.spellings} for each in quantized or found.values()):
        return None, []
    makers = {each.made_at_load_for: each for each in registry.formats.values() if each.made_at_load_for}
    if wanted in makers and not quantized:
        return makers[wanted], []
    message = f"--quantization is {wanted}, but the checkpoint's weights are {' and '.join(sorted(found))}"
    hint = "" if quantized else f", and only {', '.join(makers)} can be made while they load"
    meant = (Edit("quantization", wanted.lower()),) if wanted.lower() in makers and not quantized else ()
    return None, [Problem(message + hint, (*meant, Edit.drop("quantization")))]


def _model_limit_problems(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[Problem]:
    """Yield a problem for each requested dtype or context length that the target or the draft cannot support."""
    if stored.description.overflows_float16:
        for name in ("dtype", "kv_cache_dtype"):
            if getattr(settings, name) in ("half", "float16"):
                message = f"{flag(name)} is float16, which this model's activations overflow; bfloat16 holds them"
                yield Problem(message, (Edit(name, "bfloat16"),))
    covered = stored.description.max_context
    if stored.description.is_encoder and (settings.context_length or 0) > covered:
        message = f"--context-length is {settings.context_length}, but the model has {covered} positions"
        yield Problem(message, (Edit("context_length", covered),))
    elif settings.context_length and settings.context_length > covered:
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
