"""`core plan --search`: reads its flags, runs the search, and prints or draws what it found."""

import json
from pathlib import Path

from core.cli import terminal
from core.cli.arguments import Invocation
from core.errors import UsageError
from core.planning.estimate.workload import Targets, Workload, read_numbers
from core.planning.explain.gpu_survey import ALL
from core.planning.inputs.plugins.registry import Registry
from core.planning.search import chart
from core.planning.search.report import findings_json, findings_text
from core.planning.search.search import Query, search
from core.planning.wording import listed, suggestion


def run_search(invocation: Invocation, workload: Workload | None, registry: Registry) -> bool:
    """Search and print the report. Return whether any deployment meets the targets."""
    findings = search(invocation.settings, _query(invocation, workload, registry), registry, invocation.extras)
    if invocation.json:
        print(json.dumps(findings_json(findings, invocation.extras, registry)))
    else:
        terminal.show(findings_text(findings, invocation.extras, registry, terminal.width()))
    if invocation.chart is not None and findings.best:
        if not any(findings.frontiers.values()):
            raise UsageError("--chart has nothing to draw: no load of one request or more decodes within the targets")
        try:
            Path(invocation.chart).write_text(chart.as_svg(findings.frontiers))
        except OSError as error:
            raise UsageError(f"--chart {invocation.chart} cannot be written: {error.strerror}") from error
    return bool(findings.best)


def _query(invocation: Invocation, workload: Workload | None, registry: Registry) -> Query:
    settings = invocation.settings
    if not (workload and workload.rate):
        raise UsageError("--search needs a rate of requests, as in --workload rate=20,input=1024,output=256")
    if invocation.diff or invocation.explain or invocation.peer or settings.expect or settings.env_report:
        raise UsageError("--diff, --expect, --explain, --peer and --env-report are about one plan, and not a --search")
    if settings.speculative_algorithm and not workload.accept:
        raise UsageError("speculation depends on the text, so state an accept length in --workload, such as accept=2.5")
    if Path(invocation.chart or "").suffix.lower() not in ("", ".svg"):
        raise UsageError(f"--chart writes an SVG, so {invocation.chart} should end in .svg")
    targets = Targets() if invocation.targets is None else Targets.parse(invocation.targets)
    prices = {} if invocation.prices is None else read_numbers(invocation.prices, "--prices", registry.gpus)
    if (gpu := (settings.gpu or ALL).lower()) == ALL:
        return Query(workload, targets, list(prices or registry.gpus), prices)
    if gpu not in registry.gpus:
        raise UsageError(
            f"--gpu {gpu} is no profile{suggestion(gpu, registry.gpus)}; there are {listed(registry.gpus)}"
        )
    if prices and gpu not in prices:
        raise UsageError(f"--prices has no price for --gpu {gpu}")
    return Query(workload, targets, [gpu], prices)
