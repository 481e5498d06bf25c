"""Divides a model's layers among pipeline stages, and sizes the memory of each stage."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from msgspec.structs import replace

from core.api import LoRANeed, dtype_bytes
from core.api.models import ModelDescription
from core.plan import Binding, KVCost, Plan, StagePlan, WeightsPlan, stage_bindings, stage_model, stage_models
from core.planning.inputs.model.tensors import weight_bytes
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings
from core.planning.solve.features.lora import slot_bytes
from core.planning.solve.features.towers import Towers
from core.planning.solve.sizing.demand import Demand, Sizes
from core.planning.solve.sizing.padding import padding_of_sites
from core.planning.wording import counted, layer_ranges, listed

KVBytes = Callable[[ModelDescription], Mapping[int, int]]
"""Returns `Demand.bytes_per_token` for the layers of a part of the model."""


@dataclass(frozen=True, slots=True)
class PipelineChoice:
    """The pipeline stages and the sizes that the fullest one leaves, with any problems of `--pp-size`."""

    sizes: Sizes
    stages: tuple[StagePlan, ...] = ()
    fullest: StagePlan | None = None
    problems: tuple[Problem, ...] = ()

    def largest_cache(self, model: ModelDescription, bindings: Sequence[Binding]) -> tuple[Sequence[Binding], KVCost]:
        """Return the bindings and the KV cost of the stage whose caches take the most memory."""
        if not self.stages:
            return bindings, self.sizes.cost
        stage = max(self.stages, key=lambda each: each.kv.size(self.sizes.tokens) + each.kv.state_bytes)
        return stage_bindings(bindings, stage_model(model, stage.layers)), stage.kv

    def with_fullest_weights(self, plan: Plan) -> Plan:
        """Return the plan with the fullest stage's bytes of weights and LoRA slots, in place of the whole model's."""
        if not (stage := self.fullest):
            return plan
        lora = plan.lora and replace(plan.lora, size=stage.lora)
        return replace(plan, weights=replace(plan.weights, size=stage.weights - stage.lora), lora=lora)


def fit_stages(
    fit: Callable[..., Sizes], demand: Demand, settings: Settings, weights: WeightsPlan, kv_bytes: KVBytes
) -> PipelineChoice:
    """Cut one rank's shard of the model into `--pp-size` stages, and fit each into a device's memory.

    `fit` is `fit_memory` with its keyword arguments, and `demand` is that of the whole shard. Every stage runs the same
    schedule, so all get the smallest pools that any has room for.
    """
    model, dtype, bindings, towers = demand.model, demand.dtype, demand.bindings, demand.towers
    formats = {site: weights.formats[name] for site, name in weights.site_formats.items()}
    padding = padding_of_sites(bindings, "target")

    def held(layers: range, part: ModelDescription) -> int:
        return weight_bytes(part, formats, dtype, padding) + towers.size * (layers.start == 0)

    joined = _joined_layers(model, towers)
    # `pooling_problems` refuses stages for an embedding model.
    problems = () if model.pooling else (*_cut_problems(settings, model, joined), *_feature_problems(settings))
    count = min(settings.pp_size, model.num_layers)
    # If there are too few places to cut, any will do to estimate the memory.
    starts = [n for n in range(model.num_layers) if n not in joined or count > model.num_layers - len(joined)]
    blocks = [range(*ends) for ends in pairwise([*starts, model.num_layers])]
    block_bytes = list(map(held, blocks, stage_models(model, blocks)))
    cuts = [range(blocks[a].start, blocks[b - 1].stop) for a, b in pairwise(balanced(block_bytes, count))]

    windows = dict.fromkeys(kv_bytes(model), 0)  # Every stage has the page tables of all the cache groups.
    token_bytes = (model.carried_width or 2 * model.hidden_size) * dtype_bytes(dtype)
    demands, loras = [], []
    for layers, part in zip(cuts, stage_models(model, cuts), strict=True):
        own = stage_bindings(bindings, part)
        loras.append(sum(len(each.sites) * slot_bytes(each.need) for each in own if isinstance(each.need, LoRANeed)))
        is_first, is_last = layers == cuts[0], layers == cuts[-1]
        demands.append(
            dataclasses.replace(
                demand,
                bindings=own,
                weights=held(layers, part) + loras[-1],
                towers=towers if is_first else Towers(),
                bytes_per_token={**windows, **kv_bytes(part)},
                samples=is_last,
                # A stage has a buffer to receive into, one to write its result to, and one to send that from.
                handed_on=token_bytes * ((not is_first) + 2 * (not is_last)),
            )
        )
    tightest = min(map(fit, demands), key=lambda it: (it.cost.state.slots if it.cost.state else 2**31, it.tokens))
    sizes = [fit(each, tightest) for each in demands]
    stages = tuple(
        StagePlan(
            start=n.start, stop=n.stop, weights=it.memory.weights, lora=lora, reserve=it.memory.reserve, kv=it.cost
        )
        for n, it, lora in zip(cuts, sizes, loras, strict=True)
    )
    shared, fullest = _shared_sizes(sizes, stages)
    return PipelineChoice(shared, stages, fullest, problems)


def balanced(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    """Divide `sizes` into `count` runs, the largest as small as can be and the rest even. Returns the runs' bounds."""
    sums = list(accumulate(sizes, initial=0))
    # By where the last run ends: the largest run, the sum of the runs' squares, and their bounds.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for runs in range(1, count + 1):
        best = {
            stop: min(
                (max(largest, run := sums[stop] - sums[start]), squares + run**2, (*bounds, stop))
                for start, (largest, squares, bounds) in best.items()
                if start < stop
            )
            for stop in range(runs, len(sizes) - count + runs + 1)
        }
    return best[len(sizes)][2]


def _shared_sizes(sizes: Sequence[Sizes], stages: Sequence[StagePlan]) -> tuple[Sizes, StagePlan]:
    """Return the sizes that every stage can hold, and the stage that leaves the least memory free with them."""
    tokens, max_tokens = min(each.tokens for each in sizes), min(each.max_tokens for each in sizes)
    limiting, stage = min(
        zip(sizes, stages, strict=True), key=lambda it: (not it[0].problems, it[0].context_length, it[0].tokens)
    )
    where = f"in pipeline stage {stages.index(stage)} ({layer_ranges(stage.layers)}), "
    problems = tuple(dataclasses.replace(each, message=where + each.message) for each in limiting.problems)
    fullest = max(stages, key=lambda it: it.weights + it.reserve + it.kv.state_bytes + it.kv.size(tokens))
    own = sizes[stages.index(fullest)]
    shared = dataclasses.replace(
        limiting, memory=own.memory, cost=own.cost, tokens=tokens, max_tokens=max_tokens, problems=problems
    )
    return shared, fullest


def _joined_layers(model: ModelDescription, towers: Towers) -> dict[int, str]:
    """Return the layers that must be in the same stage as the one before, each with the reason."""
    deepstack = min(max((tower.deepstack_layers for tower in towers.loaded), default=0), model.num_layers)
    joined = dict.fromkeys(range(1, deepstack), "read the vision tower's features")
    layer_of, indexed = {site.name: site.layer for site in model.attentions}, 0
    for site in model.attentions:
        if site.kv_source:
            joined |= dict.fromkeys(range(layer_of[site.kv_source] + 1, site.layer + 1), "share a KV cache")
        if site.reuses_picks:
            joined |= dict.fromkeys(range(indexed + 1, site.layer + 1), "share an indexer")
        elif site.variant == "sparse_mla":
            indexed = site.layer
    return joined


def _cut_problems(settings: Settings, model: ModelDescription, joined: Mapping[int, str]) -> Iterator[Problem]:
    pp, most = settings.pp_size, model.num_layers - len(joined)
    if not model.pipelined:
        if model.fallback:
            cause = f"the {model.fallback} fallback runs a model as a single layer"
        else:
            cause = f"the family of {model.architecture} does not declare that it builds one stage's layers"
        yield Problem(f"--pp-size is {pp}, but {cause}", _without_stages(settings))
    elif pp > most:
        why = f", because layers that {listed(dict.fromkeys(joined.values()))} must be in one stage" if joined else ""
        message = f"--pp-size is {pp}, but the model's {model.num_layers} layers make at most {counted(most, 'stage')}"
        yield Problem(message + why, (Edit("pp_size", most), *_without_stages(settings)))


def _feature_problems(settings: Settings) -> Iterator[Problem]:
    """Yield a problem for each requested feature that pipeline stages cannot have."""
    if settings.speculative_algorithm:
        message = "speculative decoding does not work with pipeline stages (--pp-size)"
        yield Problem(message, (Edit.drop("speculative_algorithm"), *_without_stages(settings)))
    if settings.disaggregation_mode != "null":
        message = "a prefill or decode worker cannot have pipeline stages (--pp-size)"
        yield Problem(message, (*_without_stages(settings), Edit.drop("disaggregation_mode")))


def _without_stages(settings: Settings) -> tuple[Edit, ...]:
    """Suggest using the same ranks for tensor parallelism, or else one stage's ranks alone."""
    return Edit("tp_size", settings.tp_size * settings.pp_size, (Edit("pp_size", 1),)), Edit.drop("pp_size")
