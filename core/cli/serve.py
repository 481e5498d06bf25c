import logging
from contextlib import nullcontext

from core.errors import CoreError, ProbeError, RefusedError, UsageError
from core.planning.pins import read_pins
from core.planning.problems import Edit
from core.planning.registry import Registry
from core.planning.report import command, to_text
from core.planning.settings import Settings
from core.planning.verdict import judge
from core.server.addresses import listen
from core.server.run import run_server


def serve(settings: Settings, registry: Registry) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("core").setLevel(settings.log_level.upper())
    if settings.nnodes > 1 and not settings.dist_init_addr:
        raise UsageError(f"--nnodes {settings.nnodes} needs --dist-init-addr HOST:PORT, an address of node 0")
    with nullcontext() if settings.node_rank else listen(settings.host, settings.port, "--host or --port") as listener:
        verdict = judge(settings, registry, to_serve=True)
        if verdict.plan is None:
            raise RefusedError(to_text(verdict))
        print(to_text(verdict), end="\n\n", flush=True)
        try:
            run_server(verdict, verdict.plan, listener)
        except ProbeError as error:
            raise CoreError(f"{error}\n{_way_around(error.backend, settings, registry)}") from error


def _way_around(backend: str, settings: Settings, registry: Registry) -> str:
    """A command that does without a backend, given as KIND:NAME, if negotiation accepts one."""
    failed = next(each for each in registry.backends if each.id == backend)
    pins = [pin for pin in read_pins(settings) if registry.find(pin.selector.kind, pin.backend) == failed]
    for edit in [*(Edit.drop(pin.setting) for pin in pins), Edit("exclude_backend", (backend,))]:
        settings = edit.applied_to(settings)
    verdict = judge(settings, registry, to_serve=True)
    working = [settings] if verdict.plan else [fix.settings for fix in verdict.fixes]
    usable = [each for each in working if backend in each.exclude_backend and not each.assume]
    return f"Fix: do without it\n  {command(usable[0])}" if usable else "No other installed backend can replace it."
