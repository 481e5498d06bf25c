"""A verdict, for people and for programs. The text is plain ASCII, and is wrapped only if given a width."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from core.planning.explain.changes import Change
from core.planning.explain.fixes import Fix
from core.planning.explain.record import SCHEMA
from core.planning.explain.result import Leftovers, Verdict
from core.planning.explain.summary import binding_table, fact_table
from core.planning.problems import Problem
from core.planning.settings import KEY_VARIABLE, Settings, to_arguments
from core.planning.solve.negotiation import Candidate, Demand, where
from core.planning.wording import counted

UNWRAPPED = 10**6


def to_json(verdict: Verdict, *, explain: bool = False) -> dict[str, Any]:
    report = {"schema": SCHEMA, "ok": verdict.plan is not None, "bindings": [], **verdict.record}
    report |= {
        "problems": [{"message": problem.message} for problem in verdict.problems],
        "fixes": [{"summary": fix.summary, "args": plan_arguments(fix.settings, verdict)} for fix in verdict.fixes],
        "notes": list(verdict.notes),
    }
    if explain:
        report["explanation"] = [
            {"site": site, "candidates": [_candidate(each) for each in candidates]}
            for site, candidates in _folded_contests(verdict)
        ]
    return report


def to_text(verdict: Verdict, width: int = UNWRAPPED, *, explain: bool = False) -> str:
    sections: list[Iterable[str]] = [[title(verdict)]]
    if verdict.plan:
        sections += [binding_table(verdict.record), fact_table(verdict.plan, verdict.record, verdict.device)]
    for number, problem in enumerate(verdict.problems, 1):
        sections.append(_problem(problem, f"{number:3}. " if len(verdict.problems) > 1 else "  ", width))
    for number, fix in enumerate(verdict.fixes, 1):
        sections.append(_fix(fix, f"Fix {number}: " if len(verdict.fixes) > 1 else "Fix: ", verdict.leftovers, width))
    if verdict.problems and not verdict.fixes and any(problem.edits for problem in verdict.problems):
        sections.append(["No change of flags that was tried mends this."])
    if explain and verdict.contests:
        sections.append(_explanation(verdict, width))
    if verdict.notes:
        sections.append(bullets("Notes", verdict.notes, width))
    return "\n\n".join("\n".join(lines) for lines in sections)


def title(verdict: Verdict) -> str:
    ranks = verdict.plan.layout.ranks if verdict.plan and verdict.plan.on_gpu and verdict.plan.node.gpu_step else 1
    count = f"{ranks} x " if ranks > 1 else ""
    return f"{'Servable' if verdict.plan else 'Refused'}: {verdict.settings.model_path} on {count}{verdict.device}"


def changes_text(verdict: Verdict, changes: Sequence[Change], path: str, width: int, *, explain: bool) -> str:
    """A refusal follows in full, since its causes are what has changed."""
    of_stack, others = ([str(each) for each in changes if each.of_stack is wanted] for wanted in (True, False))
    headline = f"{counted(len(of_stack), 'change')} to the stack since {path}"
    sections = [
        [title(verdict) if verdict.plan else to_text(verdict, width)],
        bullets(headline, of_stack, width)
        if of_stack
        else [f"Same {'stack' if verdict.plan else 'verdict'} as {path}"],
        *([bullets("Other differences", others, width)] if others else []),
        *([_explanation(verdict, width)] if explain and verdict.contests else []),
        *([bullets("Notes", verdict.notes, width)] if verdict.plan and verdict.notes else []),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def plan_arguments(settings: Settings, verdict: Verdict) -> list[str]:
    return [word for flag in to_arguments(settings, verdict.leftovers.spelt_out) for word in flag]


def command(settings: Settings, leftovers: Leftovers, width: int = UNWRAPPED) -> str:
    """The command that serves these settings, on the host that they describe. It is indented."""
    flags = to_arguments(replace(settings, gpu=None, env_report=None, assume=()), leftovers.spelt_out)
    variables = [f"{name}={shlex.quote(value)}" for name, value in leftovers.variables.items()]
    pieces = [*variables, "core serve", *map(shlex.join, flags)]
    pieces += [f'--api-key "${KEY_VARIABLE}"'] if leftovers.had_key else []
    lines = [f"  {pieces[0]}"]
    for piece in pieces[1:]:
        if len(f"{lines[-1]} {piece} \\") > width:
            lines.append(f"      {piece}")
        else:
            lines[-1] += f" {piece}"
    return " \\\n".join(lines)


def bullets(heading: str, items: Iterable[str], width: int) -> Iterator[str]:
    yield heading
    yield from (_paragraph(item, "  - ", width) for item in items)


def _paragraph(text: str, lead: str, width: int) -> str:
    """Any further lines of the text are commands, and are left whole."""
    first, *commands = text.split("\n")
    indent = " " * len(lead)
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


def _fix(fix: Fix, label: str, leftovers: Leftovers, width: int) -> Iterator[str]:
    yield _paragraph(fix.summary, label, width)
    if installs := [pin for edit in fix.edits for pin in edit.installs]:
        indexes = sorted({f"--extra-index-url={edit.index_url}" for edit in fix.edits if edit.index_url})
        yield f"  {shlex.join(['pip', 'install', *indexes, *installs])}"
    if fix.settings.nnodes > 1 and not fix.settings.dist_init_addr:
        yield "  # On each node, add its --node-rank, and --dist-init-addr HOST:PORT of node 0."
    yield command(fix.settings, leftovers, width)


def _folded_contests(verdict: Verdict) -> list[tuple[str, Sequence[Candidate]]]:
    """Sites of one role and format that were decided in the same words are told together."""
    alike: dict[tuple[Any, ...], tuple[list[Demand], Sequence[Candidate]]] = {}
    for contest in verdict.contests:
        demand, words = contest.demand, [(each.name, each.priority, each.fate) for each in contest.candidates]
        key = (demand.role, demand.need.KIND, getattr(demand.need, "weight_format", None), *words)
        alike.setdefault(key, ([], contest.candidates))[0].append(demand)
    return [(where(demands), candidates) for demands, candidates in alike.values()]


def _candidate(candidate: Candidate) -> dict[str, Any]:
    about = {"backend": candidate.name, "plugin": candidate.match.installed.plugin, "priority": candidate.priority}
    return about | {"lost_because": candidate.fate or None}


def _explanation(verdict: Verdict, width: int) -> Iterator[str]:
    yield "Candidates, with their priorities"
    widest = max((len(each.name) for contest in verdict.contests for each in contest.candidates), default=0)
    for site, candidates in _folded_contests(verdict):
        yield f"  {site}"
        for each in candidates:
            priority = "" if each.priority is None else each.priority
            lead = f"    {' ' if each.fate else '*'} {each.name:{widest}} {priority:4}  "
            yield _paragraph(each.fate or "is chosen", lead, width)
