"""Plans LoRA: reads the adapters that the flags name, chooses the sites that get slots, and sizes those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from core.api import LoRANeed, dtype_bytes
from core.api.models import LinearSite, ModelDescription
from core.checkpoint.adapter import StoredAdapter
from core.errors import CheckpointError
from core.plan import Adapter, LoRAPlan
from core.planning.inputs.model.adapters import (
    AdapterSpec,
    adaptable_shapes,
    limit_faults,
    matched_adapter,
    short_names,
    why_not_adaptable,
)
from core.planning.problems import Edit, Problem
from core.planning.settings import LORA_SETTINGS, Settings, flag, given_settings
from core.planning.solve.backends.site_groups import SiteGroup
from core.planning.wording import suggestion

ReadAdapter = Callable[[str], StoredAdapter | str]
"""Reads the adapter at a path, or returns why it cannot be read."""

_DEFAULT_RANK = 64
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_WITHOUT_LORA = Edit("enable_lora", False, along=tuple(map(Edit.drop, LORA_SETTINGS)))


@dataclass(frozen=True, slots=True)
class LoRAChoice:
    """The plan for LoRA, if it is on, with the site groups that need a LoRA kernel."""

    plan: LoRAPlan | None = None
    groups: Sequence[SiteGroup] = ()
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()

    @property
    def size(self) -> int:
        return self.plan.size if self.plan else 0


def choose_lora(
    settings: Settings, whole: ModelDescription, shard: ModelDescription, read: ReadAdapter, device: str, dtype: str
) -> LoRAChoice:
    """Plan LoRA for a model, given as a `whole` and as one rank's `shard`."""
    if not settings.serves_lora:
        idle = given_settings(settings, LORA_SETTINGS)
        return LoRAChoice(notes=[f"{flag(name)} has no effect without --enable-lora" for name in idle])
    if whole.fallback:
        message = f"LoRA is not served through the {whole.fallback} fallback; merge the adapter into the weights"
        return LoRAChoice(problems=[Problem(message, (_WITHOUT_LORA,))])
    shapes = adaptable_shapes(whole)
    adapters, problems = _read_all(settings, whole, shapes, read)
    known = short_names(shapes)
    names = [own for name in settings.lora_target_modules for own in _expanded(name, known)]
    problems += _target_problems(names, known, whole)
    names = names or short_names(module for each in adapters for module in each.modules) or known
    sites = [
        site
        for site in shard.linears
        if not why_not_adaptable(site, shard) and set(names) & set(short_names(p.name for p in site.matrix.parts))
    ]
    rank = settings.max_lora_rank or max((each.rank for each in adapters), default=_DEFAULT_RANK)
    groups = _groups(sites, rank, settings.max_loras_per_batch, device, dtype)
    plan = LoRAPlan(
        slots=settings.max_loras_per_batch,
        rank=rank,
        max_loaded=settings.max_loaded_loras,
        shapes=shapes,
        targeted=tuple(sorted({part.name for site in sites for part in site.matrix.parts})),
        size=sum(len(each.sites) * slot_bytes(each.need) for each in groups if isinstance(each.need, LoRANeed)),
        adapters=tuple(adapters),
    )
    return LoRAChoice(plan, groups, [*problems, *_limit_problems(plan)], list(_notes(settings, plan)))


def _read_all(
    settings: Settings, model: ModelDescription, shapes: Mapping[str, tuple[int, int]], read: ReadAdapter
) -> tuple[list[Adapter], list[Problem]]:
    adapters: list[Adapter] = []
    problems = []
    for number, text in enumerate(settings.lora_paths, 1):
        try:
            spec = AdapterSpec.parse(text)
        except ValueError as error:
            problems.append(Problem(f"--lora-paths takes PATH, NAME=PATH or JSON, not {text!r}: {error}"))
            continue
        try:
            if spec.lora_name == (settings.served_model_name or settings.model_path):
                raise CheckpointError("it has the base model's name; give it another, as NAME=PATH")
            if isinstance(stored := read(spec.lora_path), str):
                raise CheckpointError(stored)
            adapters.append(matched_adapter(number, spec, stored, model, shapes, settings.enable_multimodal))
        except CheckpointError as error:
            problems.append(Problem(f"the LoRA adapter {spec.lora_name}: {error}", (_WITHOUT_LORA,)))
    return adapters, problems


def _expanded(name: str, known: Sequence[str]) -> Sequence[str]:
    """Return the modules that one value of `--lora-target-modules` stands for."""
    if name in known:
        return [name]
    return known if name in ("all", "all-linear") else [it for it in _FUSED.get(name, ()) if it in known] or [name]


def _target_problems(names: Sequence[str], known: Sequence[str], model: ModelDescription) -> Iterator[Problem]:
    for name in dict.fromkeys(each for each in names if each not in known):
        owners = (site for site in model.linears if name in short_names(part.name for part in site.matrix.parts))
        reason = next(filter(None, (why_not_adaptable(site, model) for site in owners)), None)
        cause = f"is {reason}" if reason else f"is no linear module of the layers{suggestion(name, known)}"
        message = f"--lora-target-modules has {name}, which {cause}; this model takes all, or {', '.join(known)}"
        yield Problem(message, (Edit.drop("lora_target_modules"),))


def _groups(sites: Sequence[LinearSite], rank: int, slots: int, device: str, dtype: str) -> list[SiteGroup]:
    grouped: dict[LoRANeed, list[LinearSite]] = {}
    blank = LoRANeed(device=device, dtype=dtype, rows=0, columns=0, parts=0, rank=rank, slots=slots, part_rows=())
    for site in sites:
        # Sharding may turn one module into several runs of output features, which still share its down projection.
        rows = tuple(sum(run.rows for run in runs) for _, runs in groupby(site.matrix.parts, lambda part: part.name))
        need = replace(blank, rows=site.matrix.rows, columns=site.matrix.columns, parts=len(rows), part_rows=rows)
        grouped.setdefault(need, []).append(site)
    return [
        SiteGroup("target", need, tuple(site.name for site in own), tuple(sorted({site.layer or 0 for site in own})))
        for need, own in grouped.items()
    ]


def slot_bytes(need: LoRANeed) -> int:
    """Return the bytes of all the slots of one site."""
    return need.slots * need.rank * (need.parts * need.columns + need.rows) * dtype_bytes(need.dtype)


def _limit_problems(plan: LoRAPlan) -> Iterator[Problem]:
    """Yield a problem for the first adapter that breaks each limit."""
    edits = {"max_loras_per_batch": Edit("max_loras_per_batch", sum(each.pinned for each in plan.adapters) + 1)}
    reported: set[str] = set()
    for index, adapter in enumerate(plan.adapters):
        for setting, fault in limit_faults(adapter, plan.adapters[:index], plan).items():
            if setting not in reported:
                reported.add(setting)
                fixes = () if setting == "lora_paths" else (edits.get(setting) or Edit.drop(setting),)
                yield Problem(f"the LoRA adapter {adapter.name}: {fault}", fixes)


def _notes(settings: Settings, plan: LoRAPlan) -> Iterator[str]:
    if len(plan.adapters) > plan.slots:
        held = f"a step mixes at most {plan.slots} of the {len(plan.adapters)} LoRA adapters"
        yield f"{held}, and requests for others wait; --max-loras-per-batch raises that"
    if settings.speculative_algorithm:
        yield "LoRA adapters do not apply to a draft model, so it may be accepted less often; the output is the same"
