"""`core plan`, which prints the planning result for a command, and `core env`, which describes this host."""

import json
import platform
from dataclasses import replace

from core.cli import terminal
from core.cli.arguments import Invocation, read_invocation
from core.cli.search import run_search
from core.errors import UsageError
from core.planning.estimate.workload import Workload
from core.planning.explain.changes import changes_since
from core.planning.explain.gpu_survey import ALL, survey, survey_text
from core.planning.explain.performance import estimate_plan
from core.planning.explain.planner import Planner, run_planner
from core.planning.explain.record import SCHEMA, read_saved
from core.planning.explain.report import changes_text, plan_arguments, to_json, to_text
from core.planning.inputs.machine.env_report import write_report
from core.planning.inputs.machine.host import inspect_host
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import PLAN_ONLY, given_settings
from core.planning.solve.features.pairing import Peer
from core.utils.version import __version__


def plan(invocation: Invocation, registry: Registry) -> bool:
    """Plan the command and print the report. Return whether the model is servable."""
    workload = None if invocation.workload is None else Workload.parse(invocation.workload)
    if invocation.search:
        return run_search(invocation, workload, registry)
    if stray := [name for name in ("targets", "prices", "chart") if getattr(invocation, name) is not None]:
        raise UsageError(f"--{stray[0]} needs --search")
    if (invocation.settings.gpu or "").lower() == ALL:
        if workload:
            raise UsageError("to compare all GPUs under a --workload, add --search; or name a profile with --gpu")
        return _plan_for_all(invocation, registry)
    saved = read_saved(invocation.diff, "--diff") if invocation.diff is not None else None
    extras = replace(invocation.extras, peer=_plan_peer(invocation, registry))
    result = run_planner(invocation.settings, registry, to_serve=False, extras=extras, remedies=True)
    report = to_json(result, explain=invocation.explain)
    performance = None
    if workload and result.plan:
        performance = estimate_plan(result.plan, result.settings, result.device, workload, registry)
        report["estimate"] = performance.to_json()
    changes = changes_since(saved, report) if saved else []
    if invocation.json:
        rows = [{key: getattr(each, key) for key in ("subject", "before", "after", "of_stack")} for each in changes]
        print(json.dumps(report | ({"changes": rows} if saved else {})))
    elif invocation.diff:
        terminal.show(changes_text(result, changes, invocation.diff, terminal.width(), explain=invocation.explain))
    else:
        terminal.show(to_text(result, terminal.width(), explain=invocation.explain))
    if performance and not invocation.json:
        terminal.show(f"\n{performance.to_text(terminal.width())}")
    return result.plan is not None


def describe_host(registry: Registry) -> str:
    """Return the text that `core env` prints, which `--env-report` reads on another host."""
    report, obstacle = inspect_host(registry)
    about = [f"core: {__version__}", f"Python: {platform.python_version()}"]
    return "\n".join([*about, *write_report(report), *([f"The GPU is not used: {obstacle}"] if obstacle else [])])


def _plan_peer(invocation: Invocation, registry: Registry) -> Peer | None:
    """Plan the line of `--peer`. Unless it names its own, it has this command's model and host."""
    if invocation.peer is None:
        return None
    names = given_settings(invocation.settings, ["model_path", "device", *PLAN_ONLY])
    inherited = {name: getattr(invocation.settings, name) for name in names}
    try:
        peer = read_invocation([f"--command={invocation.peer}"], {}, registry, to_serve=False, inherited=inherited)
        planner = Planner(peer.settings, registry, to_serve=False, extras=peer.extras)
        result = planner.plan(peer.settings, with_fixes=False)
    except UsageError as error:
        fault = str(error).removeprefix("in --command, ").replace("--command", "the text")
        raise UsageError(f"in --peer, {fault}") from None
    return Peer(peer.settings, result.plan, tuple(each.message for each in result.problems))


def _plan_for_all(invocation: Invocation, registry: Registry) -> bool:
    if invocation.diff or invocation.explain or invocation.settings.expect:
        raise UsageError("--diff, --expect and --explain are about one plan; name a profile in place of --gpu all")
    if invocation.peer is not None:
        raise UsageError("--peer is about one pair of plans; name a profile in place of --gpu all")
    results = survey(invocation.settings, registry, invocation.extras)
    servable = any(each.plan for each in results)
    if invocation.json:
        rows = [{"gpu": v.device.name, "args": plan_arguments(v.settings, v), **to_json(v)} for v in results]
        print(json.dumps({"schema": SCHEMA, "ok": servable, "profiles": rows}))
    else:
        terminal.show(survey_text(results, terminal.width()))
    return servable
