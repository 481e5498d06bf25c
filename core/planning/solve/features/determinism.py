"""What `--enable-deterministic-inference` refuses, beyond the sites for which no backend is batch-invariant."""

from collections.abc import Iterator, Sequence

from core.api.models import ModelDescription, Tower
from core.plan import Binding
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag
from core.planning.wording import listed

_SETTING = "enable_deterministic_inference"
_FLAG, _DROP = flag(_SETTING), Edit.drop(_SETTING)


def determinism_problems(
    settings: Settings, model: ModelDescription, bindings: Sequence[Binding], towers: Sequence[Tower]
) -> Iterator[Problem]:
    """Yield a problem for each part of the plan that could make a request's bits depend on its batch."""
    if not settings.enable_deterministic_inference:
        return
    if not model.batch_invariant:
        code = f"the {model.fallback} fallback" if model.fallback else f"the code of this {model.architecture}"
        yield Problem(f"{_FLAG} cannot be kept: {code} is not batch-invariant between its layers", (_DROP,))
    if towers:
        message = f"{_FLAG} cannot be kept with --enable-multimodal: it covers text only"
        yield Problem(message, (Edit.drop("enable_multimodal"), _DROP))
    if any(each.kind == "lora" for each in bindings):
        message = f"{_FLAG} cannot be kept with LoRA: no adapter kernel is batch-invariant"
        yield Problem(message, (_DROP,))
    yield from _mixed_phase_problems(bindings)


def determinism_notes(settings: Settings) -> list[str]:
    """Return a note if deterministic mode sets a tuning table aside."""
    ignores_table = settings.enable_deterministic_inference and settings.tuning_table
    return [f"--tuning-table has no effect with {_FLAG}, in which tiles must round alike"] if ignores_table else []


def _mixed_phase_problems(bindings: Sequence[Binding]) -> Iterator[Problem]:
    """Refuse sites whose phases have different backends: a preempted request prefills the tokens that it decoded."""
    by_sites: dict[tuple[str, ...], list[Binding]] = {}
    for each in bindings:
        if each.role == "target" and each.phase:
            by_sites.setdefault(each.sites, []).append(each)
    mixed = (phases for phases in by_sites.values() if len({each.backend for each in phases}) > 1)
    for phases in {tuple(each.id for each in phases): phases for phases in mixed}.values():
        chosen = listed([f"{each.backend} for {each.phase}" for each in phases])
        message = f"{_FLAG} needs one {phases[0].kind} backend for all phases, but this plan has {chosen}"
        unpinned = (Edit.drop(f"{phase}_attention_backend") for phase in ("prefill", "decode"))
        excluded = (Edit("exclude_backend", (each.id,)) for each in phases)
        yield Problem(message, (*unpinned, *excluded, _DROP))
