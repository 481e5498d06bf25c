"""`core plan --gpu all`: finds, for each GPU profile, the fewest GPUs that serve a model."""

from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec.structs import replace

from core.api import Kind
from core.plan import KINDS
from core.planning.explain.report import bullets
from core.planning.explain.result import CommandExtras, PlanningResult
from core.planning.explain.servable import LayoutWalk, planner_for_profiles
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import Settings
from core.planning.wording import listed, table

ALL = "all"


def survey(settings: Settings, registry: Registry, extras: CommandExtras) -> list[PlanningResult]:
    """Return one planning result for each GPU profile. If no layout works, it is the refusal that came closest."""
    planner, results = planner_for_profiles(settings, registry, extras), []
    for name in registry.gpus:
        walk = LayoutWalk(replace(settings, gpu=name), planner, registry)
        fewest = next(walk.servable(), None)
        results.append(planner.plan(fewest.settings if fewest else walk.closest(), with_fixes=False))
    return results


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
    if cut := [each.device.name for each in results if _cuts_context(each)]:
        advice = "--context-length finds the GPUs for a longer one"
        sections.append(
            list(bullets("Warnings", [f"on {listed(cut)}, the context is cut to fit memory; {advice}"], width))
        )
    if causes:
        named = (f"{'all' if len(on) == len(results) else ', '.join(on)}: {cause}" for cause, on in causes.items())
        sections.append(list(bullets("Refused", named, width)))
    if shared := [note for note in results[0].notes if all(note in each.notes for each in results)]:
        sections.append(list(bullets("Notes", shared, width)))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _cuts_context(result: PlanningResult) -> bool:
    return any(each.subject == "context" for each in result.warnings)


def _cells(result: PlanningResult, kinds: Sequence[str]) -> Iterator[str]:
    record, layout = result.record, result.record["layout"]
    sizes = {"--tp": layout["tp"], "--pp": layout["pp"], "--ep": layout["ep"], "--nnodes": layout["nodes"]}
    sizes["--attn-dp-size"] = layout["attention_dp"]
    yield str(layout["tp"] * layout["pp"] * layout["replicas"])
    yield " ".join(f"{name} {count}" for name, count in sizes.items() if count > 1)
    yield f"{record['context_length']:,}"
    yield f"{record['full_length_requests']:,}"
    yield f"{record['decode_floor']['seconds'] * 1000:.1f}"
    for kind in kinds:
        yield ", ".join(dict.fromkeys(each["backend"] for each in record["bindings"] if each["kind"] == kind))
