"""Plans one worker of a prefill/decode pair, and chooses its transfer backend."""

from dataclasses import dataclass

from core.api import TransferBackend
from core.plan import DisaggregationPlan
from core.planning.inputs.machine.host import Host
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import install_hint_for_backend
from core.planning.problems import Edit, Problem
from core.planning.settings import DISAGGREGATION_SETTINGS, Settings, flag, given_settings
from core.planning.solve.backends.matching import unmet_requirements
from core.planning.wording import suggestion

_PIN = "disaggregation_transfer_backend"


@dataclass(frozen=True, slots=True)
class Disaggregation:
    """The result of `choose_disaggregation`."""

    plan: DisaggregationPlan | None = None
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()


def choose_disaggregation(settings: Settings, registry: Registry, host: Host) -> Disaggregation:
    """Plan the worker's role, if it has one."""
    if (mode := settings.disaggregation_mode) == "null":
        idle = given_settings(settings, DISAGGREGATION_SETTINGS)
        return Disaggregation(notes=tuple(f"{flag(name)} has no effect without --disaggregation-mode" for name in idle))
    if isinstance(backend := _transfer_backend(settings.disaggregation_transfer_backend, registry, host), Problem):
        return Disaggregation(problems=(backend,))
    plan = DisaggregationPlan(
        mode=mode,
        backend=backend.name,
        factory=backend.factory,
        host=settings.host,
        bootstrap_port=settings.disaggregation_bootstrap_port,
        timeout=settings.disaggregation_timeout,
    )
    device = host.device.architecture
    notes = () if device in backend.has_run_on else (f"the transfer backend {backend.name} has never run on {device}",)
    return Disaggregation(plan, notes=notes)


def _transfer_backend(pin: str, registry: Registry, host: Host) -> TransferBackend | Problem:
    """Return the pinned backend, or under `auto` the best that the host can run."""
    ranked = sorted(registry.transfers.values(), key=lambda each: (-each.priority, each.name))
    usable = [each for each in ranked if not any(unmet_requirements(each.requires, host))]
    if chosen := next((each for each in usable if pin in ("auto", each.name)), None):
        return chosen
    others = tuple(Edit(_PIN, each.name) for each in usable)
    if pin not in registry.transfers:
        hint = install_hint_for_backend(f"transfer:{pin}") or f"; installed are {', '.join(registry.transfers)}"
        meant = suggestion(pin, (each.name for each in usable))
        return Problem(f"{flag(_PIN)} {pin} is not installed{meant}{hint}", others)
    unmet = list(unmet_requirements(registry.transfers[pin].requires, host))
    installs = (edit for each in unmet for edit in each.edits)
    return Problem(f"{flag(_PIN)} {pin} {'; '.join(each.text for each in unmet)}", (*installs, *others))
