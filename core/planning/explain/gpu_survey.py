"""`core plan --gpu all`: finds, for each GPU profile, the fewest GPUs that serve a model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec.structs import replace

from core.api import Kind
from core.plan import KINDS
from core.planning.explain.planner import Planner
from core.planning.explain.report import bullets
from core.planning.explain.result import CommandExtras, PlanningResult
from core.planning.inputs.registry import Registry
from core.planning.problems import Problem
from core.planning.settings import Settings
from core.planning.solve.parallelism import GPUS_IN_A_NODE
from core.planning.wording import table

ALL = "all"
_COUNTS = (*range(1, GPUS_IN_A_NODE + 1), 16, 24, 32, 48, 64)


def survey(settings: Settings, registry: Registry, extras: CommandExtras) -> list[PlanningResult]:
    """Return one planning result for each GPU profile. If no GPU count works, it is the refusal that came closest."""
    variables = {name: value for name, value in extras.variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    planner = Planner(
        settings, registry, to_serve=False, checks_text=True, extras=dataclasses.replace(extras, variables=variables)
    )
    return [planner.plan(_fewest(replace(settings, gpu=name), planner), with_fixes=False) for name in registry.gpus]


def _fewest(settings: Settings, planner: Planner) -> Settings:
    """Return the settings with the smallest TP size that is servable, or else those with the fewest problems.

    Parallel sizes that the flags give explicitly are kept.
    """
    refused: list[tuple[Settings, tuple[Problem, ...]]] = []
    for count in _COUNTS if settings.tp_size == 1 else [settings.tp_size]:
        nodes = settings.nnodes if settings.nnodes > 1 else max(count * settings.pp_size // GPUS_IN_A_NODE, 1)
        attempt = replace(settings, tp_size=count, nnodes=nodes)
        while problems := planner.outcome(attempt).problems:
            refused.append((attempt, problems))
            # If TP cannot shard the experts, try expert parallelism. It saves no memory, so retry only if every problem
            # suggests it.
            groups = [
                [e.value for e in each.edits if e.setting == "ep_size" and e.value > attempt.ep_size]
                for each in problems
            ]
            if settings.ep_size > 1 or not all(groups):
                break
            attempt = replace(attempt, ep_size=min(groups[0]))
        else:
            return attempt
    return min(reversed(refused), key=lambda pair: (len(pair[1]), pair[0].tp_size.bit_count()))[0]


def survey_text(results: Sequence[PlanningResult], width: int) -> str:
    """Return the table that `--gpu all` prints, followed by the reasons for any refusals."""
    rows = []
    causes: dict[str, list[str]] = {}
    bound = {each.kind for result in results if result.plan for each in result.plan.bindings}
    # The first release's columns are always there, even if they are empty.
    kinds = [kind for kind, spec in KINDS.items() if spec.is_kernel and kind in {*get_args(Kind), *bound}]
    for result in results:
        profile = [result.device.name, result.device.architecture]
        if result.plan:
            rows.append([*profile, *_cells(result, kinds)])
        else:
            rows.append([*profile, "-", *[""] * (4 + len(kinds))])
            for problem in result.problems:
                causes.setdefault(problem.message, []).append(result.device.name)
    header = ["profile", "", "GPUs", "flags", "context", "fit", "ms", *kinds]
    legend = "fit: full-length requests at once. ms: the bandwidth floor of a decode step."
    sections = [[f"The fewest GPUs that serve {results[0].settings.model_path}"]]
    if any(result.plan for result in results):
        sections += [list(table(rows, header)), [f"  {legend}"]]
    if causes:
        named = (f"{'all' if len(on) == len(results) else ', '.join(on)}: {cause}" for cause, on in causes.items())
        sections.append(list(bullets("Refused", named, width)))
    if shared := [note for note in results[0].notes if all(note in each.notes for each in results)]:
        sections.append(list(bullets("Notes", shared, width)))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _cells(result: PlanningResult, kinds: Sequence[str]) -> Iterator[str]:
    record, layout = result.record, result.record["layout"]
    sizes = {"--tp": layout["tp"], "--pp": layout["pp"], "--ep": layout["ep"], "--nnodes": layout["nodes"]}
    yield str(layout["tp"] * layout["pp"] * layout["replicas"])
    yield " ".join(f"{name} {count}" for name, count in sizes.items() if count > 1)
    yield f"{record['context_length']:,}"
    yield f"{record['full_length_requests']:,}"
    yield f"{record['decode_floor']['seconds'] * 1000:.1f}"
    for kind in kinds:
        yield ", ".join(dict.fromkeys(each["backend"] for each in record["bindings"] if each["kind"] == kind))
