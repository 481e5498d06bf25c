"""`core serve`: plans the command, prints the report, and runs the server."""

from contextlib import nullcontext

from core.cli import terminal
from core.cli.arguments import Invocation
from core.errors import CoreError, ProbeError, RefusedError, UsageError
from core.planning.explain.planner import run_planner
from core.planning.explain.report import command, to_text
from core.planning.inputs.plugins.registry import Registry
from core.planning.problems import Edit
from core.planning.solve.backends.pins import read_pins
from core.server.addresses import listen
from core.server.launch.run import run_server
from core.utils import logs


def serve(invocation: Invocation, registry: Registry) -> None:
    """Plan the command and run the server. The port is taken first, so that a busy one fails before any loading."""
    settings = invocation.settings
    logs.configure(settings.log_level, settings.log_format)
    if settings.nnodes > 1 and not settings.dist_init_addr:
        raise UsageError(f"--nnodes {settings.nnodes} needs --dist-init-addr HOST:PORT, an address of node 0")
    with nullcontext() if settings.node_rank else listen(settings.host, settings.port, "--host or --port") as listener:
        result = run_planner(settings, registry, to_serve=True, extras=invocation.extras, remedies=True)
        report = to_text(result, terminal.width(), explain=invocation.explain)
        if result.plan is None:
            raise RefusedError(report)
        if settings.log_format == "json":
            logs.always(report)
        else:
            terminal.show(f"{report}\n")
        try:
            run_server(
                result, result.plan, listener, invocation.api_key, invocation.admin_api_key, registry.chat_formats
            )
        except ProbeError as error:
            raise CoreError(f"{error}\n{_workaround(error.backend, invocation, registry)}") from error


def _workaround(backend: str, invocation: Invocation, registry: Registry) -> str:
    """Suggest a servable command that avoids the backend (KIND:NAME) whose probe failed, or say that there is none."""
    settings = invocation.settings
    failed = next(each for each in registry.backends if each.id == backend)
    pins = [pin for pin in read_pins(settings) if registry.find(pin.selector.kind, pin.backend) == failed]
    for edit in [*(Edit.drop(pin.setting) for pin in pins), Edit("exclude_backend", (backend,)), Edit.drop("expect")]:
        settings = edit.applied_to(settings)
    result = run_planner(settings, registry, to_serve=True)
    working = [settings] if result.plan else [fix.settings for fix in result.fixes]
    usable = [each for each in working if backend in each.exclude_backend and not each.assume]
    if not usable:
        return "No other installed backend can replace it."
    return f"Fix: do without it\n{command(usable[0], invocation.extras, terminal.width())}"
