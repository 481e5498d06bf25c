"""The pure function from what is known to a Plan, or to all of its problems at once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from msgspec.structs import replace

from core.api import CPU, UNQUANTIZED, AttentionNeed, SpeculativeNeed, WeightFormat
from core.plan import Binding, DraftPlan, KVPlan, Layout, Plan, SpeculationPlan
from core.planning.inputs.providers import uncacheable
from core.planning.inputs.registry import Registry
from core.planning.inputs.stored import StoredModel
from core.planning.inputs.tuning import Table
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag
from core.planning.solve import memory
from core.planning.solve.demands import Served, alternatives
from core.planning.solve.graphs import choose_graphs
from core.planning.solve.layout import arrange, more_ranks, other_splits
from core.planning.solve.matching import Matcher
from core.planning.solve.negotiation import Demand, negotiate
from core.planning.solve.notes import backend_notes, checkpoint_notes, idle_flags, unknown_names
from core.planning.solve.shards import Shard, Shards
from core.planning.solve.speculation import requested_speculation
from core.planning.solve.towers import choose_towers

_DTYPE_SPELLINGS = {"float": "float32", "half": "float16"}


@dataclass(frozen=True, slots=True)
class Outcome:
    plan: Plan | None
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    demands: Sequence[Demand] = ()
    """Of the stack that was chosen, or that came closest."""


def make_plan(
    settings: Settings,
    stored: StoredModel,
    draft: StoredModel | None,
    table: Table | None,
    matcher: Matcher,
    shards: Shards,
) -> Outcome:
    """The last two remember their answers, for the next plan that differs by a flag."""
    registry, host, model = matcher.registry, matcher.host, stored.description
    device = host.device.architecture
    dtype = _dtype(settings, stored, device)
    made_at_load, format_problems = _made_at_load(settings, stored, registry)
    if absent := uncacheable(model, registry):
        others = (*stored.problems, *_unmet_requests(settings, stored, None), *format_problems)
        return Outcome(None, (*absent, *others), registry.failures)
    wish = requested_speculation(settings, draft, registry, device, dtype)
    ranks, draft = arrange(settings, host), wish.draft

    def shards_under(layout: Layout) -> list[Shard]:
        dummy = settings.load_format == "dummy"
        target = shards.of("target", stored, made_at_load, layout, dtype, dummy)
        return [target, shards.of("draft", draft, None, layout, dtype, dummy)] if draft else [target]

    held = shards_under(ranks.layout)
    served, weights, model = [each.served for each in held], [each.weights for each in held], held[0].served.model
    unsplittable = [_cannot_split(settings, each) for each in held if each.faults][:1]
    # That no backend takes the shapes of a split that cannot be made would be no second cause.
    shapes = shards_under(replace(ranks.layout, tp=1, ep=1, attention_dp=1)) if unsplittable else held
    demands = alternatives([each.served for each in shapes], wish.need, device, dtype, settings, registry)
    stack = negotiate(demands, settings, matcher)

    caches = _caches(served, stack.demands)
    shared, step_width = caches[0][0], wish.need.width if wish.need else 1
    bytes_per_token: Counter[int] = Counter()
    for need, layers in caches:
        bytes_per_token[need.window] += registry.layouts[need.kv_layout].bytes_per_token(need) * layers
    towers = choose_towers(settings, stored, host, dtype)
    graphs = choose_graphs(settings, stack.bindings, ranks.layout, device)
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
        prefill_graphs=graphs.prefill,
    )
    problems = (*stored.problems, *_unmet_requests(settings, stored, draft), *format_problems, *wish.problems)
    problems += (*ranks.problems, *unsplittable, *stack.problems, *towers.problems, *sizes.problems)
    problems += (*table.problems_on(host.device),) if table else ()
    notes = [*registry.failures, *host.notes, *checkpoint_notes(settings, stored, draft), *wish.notes, *stack.notes]
    notes += [*ranks.notes, *towers.notes, *unknown_names(settings, registry), *idle_flags(settings, stored)]
    if problems:
        return Outcome(None, problems, tuple(notes), stack.demands)

    plan = Plan(
        model=model,
        weights=replace(weights[0], size=weights[0].size + towers.size),
        towers=towers.loaded,
        speculation=_speculation(stack.bindings, DraftPlan(served[1].model, weights[1]) if draft else None),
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
            tokens=sizes.tokens,
            min_tokens=sizes.min_tokens,
            max_tokens=sizes.max_tokens,
        ),
        memory=sizes.memory,
        context_length=sizes.context_length,
        max_sequences=sizes.max_sequences,
        chunk_size=sizes.chunk_size,
        step_width=step_width,
        graph_batch_sizes=graphs.batch_sizes(settings, sizes.max_sequences),
        prefill_graphs=graphs.prefill,
        # A CPU step ends before the call that starts it returns: there is nothing to overlap with.
        overlap=device != CPU and not settings.disable_overlap_schedule,
        prefix_cache=not settings.disable_radix_cache,
        fused_ops=device != CPU,
        seed=settings.random_seed,
    )
    notes += [*sizes.notes, *graphs.notes, *backend_notes(plan, settings, registry)]
    return Outcome(plan, (), tuple(notes), stack.demands)


def _cannot_split(settings: Settings, shard: Shard) -> Problem:
    lead, faults = f"--tp-size {settings.tp_size} cannot split the {shard.served.role}:", list(shard.faults)
    edits = other_splits(settings, of_experts=all(shard.faults.values()))
    return Problem(f"{lead} {'; '.join(faults)}", edits, ("", lead, *faults))


def _caches(served: Sequence[Served], demands: Sequence[Demand]) -> list[tuple[AttentionNeed, int]]:
    """Each kind of cache on one rank, and how many layers have one of their own."""
    caches = []
    for each, demand in product(served, demands):
        if demand.role == each.role and isinstance(need := demand.need, AttentionNeed) and need.phase == "prefill":
            heads = next(site.kv_heads for site in each.model.attentions if site.name == demand.sites[0])
            caches.append((replace(need, kv_heads=heads), len(each.model.storing(demand.sites))))
    return caches


def _speculation(bindings: Sequence[Binding], draft: DraftPlan | None) -> SpeculationPlan | None:
    for worker in bindings:
        if isinstance(worker.need, SpeculativeNeed):
            exact = any(each.graph != "device_lengths" for each in bindings if each.phase in ("decode", "verify"))
            return SpeculationPlan(need=worker.need, factory=worker.factory, draft=draft, host_planned=exact)
    return None


def _dtype(settings: Settings, stored: StoredModel, device: str) -> str:
    if settings.dtype != "auto":
        return _DTYPE_SPELLINGS.get(settings.dtype, settings.dtype)
    keeps_float16 = stored.dtype == "float16" and not stored.description.overflows_float16
    return "float32" if device == CPU else "float16" if keeps_float16 else "bfloat16"


def _made_at_load(
    settings: Settings, stored: StoredModel, registry: Registry
) -> tuple[WeightFormat | None, list[Problem]]:
    """The format that `--quantization` makes, unless it only names the stored one."""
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


def _unmet_requests(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[Problem]:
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
