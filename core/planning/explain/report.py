"""Renders a planning result as text or as JSON. The text is plain ASCII, and is wrapped only if given a width.

This module lays out a refusal and its fixes. `core/planning/problems.py` lists where each problem is worded.
"""

import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from core.planning.explain.candidates import folded_selections, outcome, timing_lines, to_record
from core.planning.explain.changes import Change
from core.planning.explain.fixes import Fix
from core.planning.explain.record import SCHEMA
from core.planning.explain.result import CommandExtras, PlanningResult
from core.planning.explain.summary import binding_table, fact_table
from core.planning.problems import Problem
from core.planning.settings import KEY_VARIABLES, Settings, flag, to_arguments
from core.planning.wording import counted

UNWRAPPED = 10**6
"""A width so large that no line is wrapped."""


def to_json(result: PlanningResult, *, explain: bool = False) -> dict[str, Any]:
    """Return the report that `--json` prints. With `explain`, it lists every candidate backend for every site."""
    report = {"schema": SCHEMA, "ok": result.plan is not None, "bindings": [], **result.record}
    report |= {
        "problems": [{"message": problem.message} for problem in result.problems],
        "fixes": [_fix_record(fix, result) for fix in result.fixes],
        "warnings": [
            {"message": each.message, "fixes": [_fix_record(fix, result) for fix in each.remedies]}
            for each in result.warnings
        ],
        "notes": list(result.notes),
    }
    if explain:
        report["explanation"] = [
            {"site": site, "timed_at": selection.timed_sizes, "candidates": list(map(to_record, selection.candidates))}
            for site, selection in folded_selections(result)
        ]
    return report


def to_text(result: PlanningResult, width: int = UNWRAPPED, *, explain: bool = False) -> str:
    """Return the text report: the plan's tables, or the problems and their fixes, followed by any notes."""
    sections: list[Iterable[str]] = [[title(result)]]
    if result.plan:
        sections += [binding_table(result.record), fact_table(result.plan, result.record, result.device)]
    for number, problem in enumerate(result.problems, 1):
        sections.append(_problem(problem, f"{number:3}. " if len(result.problems) > 1 else "  ", width))
    for number, fix in enumerate(result.fixes, 1):
        sections.append(_fix(fix, f"Fix {number}: " if len(result.fixes) > 1 else "Fix: ", result.extras, width))
    if result.problems and not result.fixes and any(problem.edits for problem in result.problems):
        sections.append(["No fix was found among the flag changes that were tried."])
    if explain and result.selections:
        sections.append(_explanation(result, width))
    sections += _warnings_and_notes(result, width)
    return "\n\n".join("\n".join(lines) for lines in sections)


def title(result: PlanningResult) -> str:
    """Return the report's first line: `Servable` or `Refused`, the model and the device."""
    ranks = result.plan.layout.ranks if result.plan and result.plan.on_gpu and result.plan.node.gpu_step else 1
    count = f"{ranks} x " if ranks > 1 else ""
    return f"{'Servable' if result.plan else 'Refused'}: {result.settings.model_path} on {count}{result.device}"


def changes_text(result: PlanningResult, changes: Sequence[Change], path: str, width: int, *, explain: bool) -> str:
    """Return the text of `--diff`. A refusal is printed in full, because its problems are what has changed."""
    of_stack, others = ([str(each) for each in changes if each.of_stack is wanted] for wanted in (True, False))
    headline = f"{counted(len(of_stack), 'change')} to the stack since {path}"
    sections = [
        [title(result) if result.plan else to_text(result, width)],
        bullets(headline, of_stack, width) if of_stack else [f"Same {'stack' if result.plan else 'result'} as {path}"],
        *([bullets("Other differences", others, width)] if others else []),
        *([_explanation(result, width)] if explain and result.selections else []),
        *(_warnings_and_notes(result, width) if result.plan else []),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def plan_arguments(settings: Settings, result: PlanningResult) -> list[str]:
    """Return the arguments with which `core plan` reproduces these settings."""
    return [word for flag in to_arguments(settings, result.extras.spelt_out) for word in flag]


def command(settings: Settings, extras: CommandExtras, width: int = UNWRAPPED) -> str:
    """Return the indented `core serve` command for these settings, to be run on the host that they describe."""
    flags = to_arguments(replace(settings, gpu=None, env_report=None, assume=()), extras.spelt_out)
    variables = [f"{name}={shlex.quote(value)}" for name, value in extras.variables.items()]
    pieces = [*variables, "core serve", *map(shlex.join, flags)]
    pieces += [f'{flag(name)} "${KEY_VARIABLES[name]}"' for name in extras.keys]
    lines = [f"  {pieces[0]}"]
    for piece in pieces[1:]:
        if len(f"{lines[-1]} {piece} \\") > width:
            lines.append(f"      {piece}")
        else:
            lines[-1] += f" {piece}"
    return " \\\n".join(lines)


def bullets(heading: str, items: Iterable[str], width: int) -> Iterator[str]:
    """Yield a heading, and then each item as a wrapped bullet point."""
    yield heading
    yield from (_paragraph(item, "  - ", width) for item in items)


def _fix_record(fix: Fix, result: PlanningResult) -> dict[str, Any]:
    caveats = [each.text for each in fix.caveats]
    record = {"summary": fix.summary, "args": plan_arguments(fix.settings, result), "caveats": caveats}
    return record | ({"warnings": list(fix.warnings)} if fix.warnings else {})


def _with_caveats(fix: Fix) -> str:
    caveats = "; ".join(each.text for each in fix.caveats)
    return f"{fix.summary}. This changes what is served: {caveats}" if caveats else fix.summary


def _warnings_and_notes(result: PlanningResult, width: int) -> Iterator[Iterable[str]]:
    """Yield the section of warnings and the section of other notes, each unless it is empty."""
    lines = []
    for warning in result.warnings:
        lines.append(_paragraph(warning.message, "  ! ", width))
        for index, fix in enumerate(warning.remedies):
            lines.append(_paragraph(_with_caveats(fix), "    or: " if index else "    to avoid it: ", width))
    if lines:
        yield ["Warnings", *lines]
    if notes := [note for note in result.notes if all(note != each.message for each in result.warnings)]:
        yield bullets("Notes", notes, width)


def _paragraph(text: str, lead: str, width: int, indent: str = "") -> str:
    """Wrap the first line of `text` after `lead`. Any further lines are shell commands, and are not wrapped."""
    first, *commands = text.split("\n")
    indent = indent or " " * len(lead)
    wrapped = textwrap.fill(
        first, width, initial_indent=lead, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([wrapped, *(f"{indent}  {each}" for each in commands)])


def _problem(problem: Problem, label: str, width: int) -> Iterator[str]:
    if not problem.outline:
        yield _paragraph(problem.message, label, width)
        return
    place, lead, *reasons = problem.outline
    indent = " " * len(label)
    if place:
        yield label + place
        label = indent
    if len(reasons) == 1:
        yield _paragraph(f"{lead} {reasons[0]}", label, width)
    else:
        yield label + lead
        yield from (_paragraph(reason, f"{indent}- ", width) for reason in reasons)


def _fix(fix: Fix, label: str, extras: CommandExtras, width: int) -> Iterator[str]:
    yield _paragraph(_with_caveats(fix), label, width)
    yield from (_paragraph(each, "  # Warning: ", width, "  # ") for each in fix.warnings)
    if installs := [pin for edit in fix.edits for pin in edit.installs]:
        indexes = sorted({f"--extra-index-url={edit.index_url}" for edit in fix.edits if edit.index_url})
        yield f"  {shlex.join(['pip', 'install', *indexes, *installs])}"
    if fix.settings.nnodes > 1 and not fix.settings.dist_init_addr:
        yield "  # On each node, add its --node-rank, and --dist-init-addr HOST:PORT of node 0."
    yield command(fix.settings, extras, width)


def _explanation(result: PlanningResult, width: int) -> Iterator[str]:
    yield "Candidates, with their priorities"
    widest = max((len(each.name) for selection in result.selections for each in selection.candidates), default=0)
    for site, selection in folded_selections(result):
        yield f"  {site}"
        for each in selection.candidates:
            priority = "" if each.priority is None else each.priority
            lead = f"    {' ' if each.lost_because else '*'} {each.name:{widest}} {priority:4}  "
            yield _paragraph(outcome(each), lead, width)
        yield from (f"    {line}" for line in timing_lines(selection))
