"""`make_plan`, the pure function that combines every planning decision into a `Plan`, or into a list of problems."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from core.api import CPU, SpeculativeNeed
from core.api.models import ModelDescription
from core.plan import Binding, DraftPlan, KVPlan, Layout, Plan, SpeculationPlan
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.released import FIRST_NAMES
from core.planning.inputs.plugins.shipped_plugins import missing_kv_layout_problems
from core.planning.inputs.timings import Timing, Timings
from core.planning.inputs.tuning import Table, built_in_timings
from core.planning.problems import Edit, Problem, Shortfall
from core.planning.settings import Settings
from core.planning.solve.backends.graphs import choose_graphs
from core.planning.solve.backends.kv_scales import choose_stack
from core.planning.solve.backends.matching import Matcher
from core.planning.solve.backends.site_groups import SiteGroup
from core.planning.solve.features.determinism import determinism_notes, determinism_problems
from core.planning.solve.features.disaggregation import choose_disaggregation
from core.planning.solve.features.dispatch import choose_dispatch
from core.planning.solve.features.lora import ReadAdapter, choose_lora
from core.planning.solve.features.pooling import pooling_notes, pooling_problems
from core.planning.solve.features.speculation import choose_adaptive, requested_speculation
from core.planning.solve.features.towers import choose_towers
from core.planning.solve.model_flags import choose_dtype, load_time_format, model_limit_problems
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
from core.planning.solve.sizing.caches import bytes_per_token, cache_needs
from core.planning.solve.sizing.demand import Demand
from core.planning.solve.sizing.host_tier import choose_host_tier
from core.planning.solve.sizing.memory import fit_memory
from core.planning.solve.sizing.padding import padding_bytes
from core.planning.solve.sizing.stages import PipelineChoice, fit_stages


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
    with_built_in_timings: bool = True,
) -> Outcome:
    """Build a Plan, or list every problem. `matcher` and `shard_cache` cache results across candidate fixes."""
    if blocking := _blocking_problems(settings, stored, matcher.registry):
        return Outcome(None, tuple(blocking), matcher.registry.failures)
    timings = Timings(table.timings if table else (), _own_timings(matcher) if with_built_in_timings else ())
    choices = _Choices(settings, stored, draft, table, matcher, shard_cache, read_adapter, timings)
    groups = choices.stack.groups
    if problems := tuple(choices.problems()):
        return Outcome(None, problems, tuple(choices.notes()), groups, timings)
    plan = choices.plan()
    return Outcome(plan, (), (*choices.notes(), *choices.notes_on(plan)), groups, timings, stored, choices.shortfalls())


def _own_timings(matcher: Matcher) -> list[Timing]:
    """Return the built-in timings, but for any whose backend's name now belongs to someone else's plugin."""
    foreign = {each.id for each in matcher.registry.backends if each.plugin not in FIRST_NAMES}
    return [each for each in built_in_timings(matcher.host.device.architecture) if each.backend not in foreign]


def _blocking_problems(settings: Settings, stored: StoredModel, registry: Registry) -> list[Problem]:
    """Return the problems that leave nothing to say about memory or kernels, with those that can still be found."""
    if any(each.comes_first for each in stored.problems):  # Such as weights in an unknown format.
        return [*stored.problems, *model_limit_problems(settings, stored, None)]
    if unsupported := list(pooling_problems(settings, stored.description)):
        return [*stored.problems, *unsupported]
    if absent := missing_kv_layout_problems(stored.description, registry):
        _, of_format = load_time_format(settings, stored, registry)
        return [*absent, *stored.problems, *model_limit_problems(settings, stored, None), *of_format]
    return []


class _Choices:
    """Every decision, in the order in which each depends on the earlier ones. Each is made even if another failed."""

    def __init__(
        self,
        settings: Settings,
        stored: StoredModel,
        draft: StoredModel | None,
        table: Table | None,
        matcher: Matcher,
        shard_cache: ShardCache,
        read_adapter: ReadAdapter,
        timings: Timings,
    ) -> None:
        self.settings, self.stored, self.table, self._shard_cache = settings, stored, table, shard_cache
        self.registry, self.host = registry, host = matcher.registry, matcher.host
        self.device = device = host.device.architecture
        self.dtype = dtype = choose_dtype(settings, stored, device)
        self.made_at_load, self.format_problems = load_time_format(settings, stored, registry)
        self.speculation = requested_speculation(settings, draft, registry, device, dtype)
        self.draft = draft = self.speculation.draft

        # The ranks, and each one's shard of the target and the draft.
        self.ranks = choose_parallelism(settings, host)
        self.dispatch = choose_dispatch(
            settings, self.ranks.layout, stored.description, draft.description if draft else None
        )
        self.layout = self.dispatch.layout
        self.shards = self._shards_under(self.layout)
        self.model = self.shards[0].grouped.model
        self.unsplittable = [_sharding_problem(settings, it, self.dispatch.undo) for it in self.shards if it.errors][:1]

        # The backends. If the TP split is invalid, they get unsharded shapes, to avoid reporting spurious errors.
        unsharded = replace(self.layout, tp=1, ep=1, attention_dp=1)
        shapes = [each.grouped for each in (self._shards_under(unsharded) if self.unsplittable else self.shards)]
        self.lora = choose_lora(settings, stored.description, shapes[0].model, read_adapter, device, dtype)
        models = [self.dispatch.applied_to(each) for each in shapes]
        self.stack = choose_stack(models, self.speculation.need, self.lora.groups, dtype, settings, matcher, timings)
        self.bindings = bindings = self.stack.bindings
        self.towers = choose_towers(settings, stored, host, dtype)
        self.graphs = choose_graphs(settings, bindings, self.layout, device)
        self.adaptive, self.adaptive_notes = choose_adaptive(settings, bindings, registry, device)
        self.disaggregation = choose_disaggregation(settings, registry, host)

        # The memory.
        self.caches = cache_needs([each.grouped for each in self.shards], self.stack.groups)
        self.step_width = self.speculation.need.width if self.speculation.need else 1
        self.pipeline = self._fit_memory()
        self.sizes = sizes = self.pipeline.sizes
        caching, cost = self.pipeline.largest_cache(self.model, bindings)
        self.host_tier = choose_host_tier(settings, host, self.layout, caching, sizes.memory, cost, sizes.tokens)

    def problems(self) -> Iterator[Problem]:
        settings, sizes = self.settings, self.sizes
        yield from self.stored.problems
        yield from model_limit_problems(settings, self.stored, self.draft)
        yield from self.format_problems
        yield from (*self.speculation.problems, *self.lora.problems, *self.dispatch.problems)
        yield from (*self.disaggregation.problems, *self.ranks.problems, *self.pipeline.problems)
        yield from (*self.unsplittable, *self.stack.problems, *self.towers.problems)
        yield from (*sizes.problems, *self.host_tier.problems)
        yield from self.towers.chunk_problems(
            self.model, sizes.chunk_size, sizes.context_length, self.layout.attention_dp
        )
        yield from determinism_problems(settings, self.model, self.bindings, self.towers.loaded)
        yield from self.table.problems_on(self.host.device) if self.table else ()

    def notes(self) -> Iterator[str]:
        """Yield the notes that go with a refusal as well as with a plan."""
        settings = self.settings
        yield from (*self.registry.failures, *self.host.notes, *checkpoint_notes(settings, self.stored, self.draft))
        yield from (*self.speculation.notes, *self.adaptive_notes, *self.lora.notes, *self.disaggregation.notes)
        yield from (*self.stack.notes, *self.ranks.notes, *self.dispatch.notes, *self.towers.notes)
        yield from unknown_name_notes(settings, self.registry)
        yield from unused_flag_notes(settings, self.stored)
        yield from pooling_notes(settings, self.model)

    def notes_on(self, plan: Plan) -> Iterator[str]:
        yield from (*self.sizes.notes, *self.host_tier.notes, *backend_notes(plan, self.settings, self.registry))
        yield from determinism_notes(self.settings)
        yield from table_notes(plan, self._tiles) if self._tiles else ()

    def shortfalls(self) -> tuple[Shortfall, ...]:
        of_draft = draft_shortfalls(self.settings, self.stored, self.draft)
        return *of_draft, *self.sizes.shortfalls, *self.graphs.shortfalls

    def plan(self) -> Plan:
        """Gather the choices into a plan. They must have no problems."""
        settings, sizes, bindings, target = self.settings, self.sizes, self.bindings, self.shards[0]
        draft = DraftPlan(self.shards[1].grouped.model, self.shards[1].weights) if self.draft else None
        # A CPU step ends before the call that starts it returns: there is nothing to overlap with.
        # Nor is there in a pipeline over Gloo, whose hosts wait for each transfer.
        is_synchronous = self.device == CPU or (self.pipeline.stages and self.layout.collectives == "gloo")
        plan = Plan(
            model=self.model,
            weights=replace(target.weights, size=target.weights.size + self.towers.size),
            towers=self.towers.loaded,
            speculation=_speculation_plan(bindings, draft, self.adaptive, self.speculation.token_map),
            device=self.device,
            layout=self.layout,
            node=self.ranks.node,
            libraries=self.host.versions_of(name for each in bindings for name in (each.plugin, *each.libraries)),
            dtype=self.dtype,
            bindings=bindings,
            options={name: each.default for name, each in self.registry.flags.items()} | settings.options,
            tuning=self._tiles.choices_for(bindings) if self._tiles else (),
            kv=self._kv_plan(),
            memory=sizes.memory,
            context_length=sizes.context_length,
            max_sequences=sizes.max_sequences,
            chunk_size=sizes.chunk_size,
            step_width=self.step_width,
            graph_batch_sizes=() if self.model.pooling else self.graphs.batch_sizes(settings, sizes.max_sequences),
            prefill_graphs=self.graphs.prefill,
            overlap=not (is_synchronous or settings.disable_overlap_schedule),
            prefix_cache=not (settings.disable_radix_cache or self.model.pooling),
            fused_ops=self.device != CPU,
            seed=settings.random_seed,
            memory_saver=settings.enable_memory_saver,
            lora=self.lora.plan,
            deterministic=settings.enable_deterministic_inference,
            stages=self.pipeline.stages,
            disaggregation=self.disaggregation.plan,
        )
        return self.pipeline.with_fullest_weights(plan)

    @property
    def _tiles(self) -> Table | None:
        """A table's tiles are each the fastest for one size of step, and need not round alike."""
        return None if self.settings.enable_deterministic_inference else self.table

    def _shards_under(self, layout: Layout) -> list[ModelShard]:
        shard = partial(
            self._shard_cache.get, layout=layout, dtype=self.dtype, dummy=self.settings.load_format == "dummy"
        )
        target = shard("target", self.stored, self.made_at_load)
        return [target, shard("draft", self.draft, None)] if self.draft else [target]

    def _fit_memory(self) -> PipelineChoice:
        settings, shards, bindings = self.settings, self.shards, self.bindings
        padding = sum(padding_bytes(each.grouped, each.weights, bindings, self.dtype) for each in shards)
        demand = Demand(
            model=self.model,
            dtype=self.dtype,
            bindings=bindings,
            weights=sum(each.weights.size for each in shards) + padding + self.towers.size + self.lora.size,
            towers=self.towers,
            bytes_per_token=bytes_per_token(self.caches, self.registry),
            page_size=self.caches[0][0].page_size,
            step_width=self.step_width,
            adaptive_drafts=self.adaptive,
            max_context=min(each.grouped.model.max_context for each in shards),
            dp_groups=self.layout.attention_dp,
            prefill_graphs=self.graphs.prefill,
        )
        larger = more_ranks(settings, self.host)
        fit = partial(
            fit_memory, settings=settings, device=self.host.device, sharing=self.ranks.sharing, more_ranks=larger
        )
        if self.layout.pp == 1:
            return PipelineChoice(fit(demand))
        return fit_stages(fit, demand, settings, shards[0].weights, self._kv_bytes_of)

    def _kv_bytes_of(self, part: ModelDescription) -> Counter[int]:
        grouped = dataclasses.replace(self.shards[0].grouped, model=part)
        return bytes_per_token(cache_needs([grouped], self.stack.groups), self.registry)

    def _kv_plan(self) -> KVPlan:
        first, sizes = self.caches[0][0], self.sizes
        return KVPlan(
            dtype=first.kv_dtype,
            layout=first.kv_layout,
            factories={need.kv_layout: self.registry.layouts[need.kv_layout].factory for need, _ in self.caches},
            page_size=first.page_size,
            bytes_per_token=sizes.cost.bytes_per_token,
            sliding=sizes.cost.sliding,
            state=sizes.cost.state,
            host=self.host_tier.plan,
            tokens=sizes.tokens,
            min_tokens=sizes.min_tokens,
            max_tokens=sizes.max_tokens,
        )


def _sharding_problem(settings: Settings, shard: ModelShard, undo_dispatch: Sequence[Edit]) -> Problem:
    lead, errors = f"--tp-size {settings.tp_size} cannot split the {shard.grouped.role}:", list(shard.errors)
    of_experts = all(shard.errors.values())
    edits = (*(undo_dispatch if of_experts else ()), *other_parallel_sizes(settings, of_experts and not undo_dispatch))
    return Problem(f"{lead} {'; '.join(errors)}", edits, ("", lead, *errors))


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
