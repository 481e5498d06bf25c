"""The estimate that `--workload` adds to a plan's report, with what must be said about its reliability."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from core.plan import Plan
from core.planning.estimate.efficiencies import MEASURED_CARDS
from core.planning.estimate.serving import Estimate, Estimator
from core.planning.estimate.steps import StepTimer
from core.planning.estimate.tuned import TimedOn
from core.planning.estimate.workload import Targets, Workload
from core.planning.explain.report import bullets
from core.planning.inputs.machine.hardware import Device, card_named
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.tuning import built_in_table, read_table
from core.planning.settings import Settings
from core.planning.wording import listed, table


@dataclass(frozen=True, slots=True)
class Performance:
    """A plan's estimate for a workload."""

    workload: Workload
    estimate: Estimate
    unmeasured: tuple[str, ...]
    """What the plan has that no estimate was ever checked on."""
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        about = {"workload": asdict(self.workload), "unmeasured": list(self.unmeasured), "notes": list(self.notes)}
        return asdict(self.estimate) | about

    def to_text(self, width: int) -> str:
        found = self.estimate
        rows = [
            ["throughput", f"{figure(found.output_tokens_per_s)} output tokens a second", found.throughput_bound],
            ["first token", f"{figure(found.first_token_ms)} ms", found.first_token_bound],
            *[["per token", f"{figure(found.per_token_ms)} ms", found.per_token_bound]] * bool(found.per_token_ms),
        ]
        lines = table([[name, value, f"bound by {bound}"] for name, value, bound in rows])
        unchecked = [f"estimates have never been measured with {listed(self.unmeasured)}"] if self.unmeasured else []
        _, *remarks = bullets("", [*self.notes, *unchecked], width)
        return "\n".join([f"Estimate for {self.workload}", *lines, *remarks])


def figure(value: float) -> str:
    """Format an estimate with three significant digits, which is more than it deserves."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def timed_tables(settings: Settings, device: Device, registry: Registry) -> list[TimedOn]:
    """Return the timings of `--tuning-table` and the built-in ones. A card that is not known is taken for `device`."""
    given = read_table(settings.tuning_table) if settings.tuning_table else None
    tables = []
    for each in filter(None, (given, built_in_table(device.architecture))):
        card = card_named(each.device, registry.gpus.values())
        tables.append(TimedOn(card if card and card.flops else device, each.timings))
    return tables


def estimate_plan(
    plan: Plan, settings: Settings, device: Device, workload: Workload, registry: Registry
) -> Performance:
    """Estimate a plan under a workload. Raises `UsageError` if that cannot be done."""
    tables = timed_tables(settings, device, registry)
    estimator, notes = Estimator(plan, device, workload, tables), []
    if workload.concurrency:
        found = estimator.burst(workload.concurrency)
        if found.running_requests < workload.concurrency:
            notes.append(f"only {found.running_requests:,} requests run at once, and the others wait")
    else:
        assert workload.rate
        found = estimator.busiest(Targets(), workload.rate) or estimator.burst(1)
        if found.requests_per_s < workload.rate:
            most = f"{figure(found.requests_per_s)} requests a second, the most that it takes without long queues"
            notes.append(f"the server falls behind: these figures are for {most}")
    if workload.accept and not plan.speculation:
        notes.append("accept has no effect without --speculative-algorithm")
    if settings.tuning_table and StepTimer(plan, device, tables[:1]).is_corrected:
        notes.append("kernels that a tuning table has timed are estimated from those times")
    elif settings.tuning_table:
        notes.append("--tuning-table has no timings of this plan's kernels, so it does not change the estimate")
    return Performance(workload, found, tuple(unmeasured(plan, device, workload, registry)), tuple(notes))


def unmeasured(plan: Plan, device: Device, workload: Workload, registry: Registry) -> Iterator[str]:
    """Name whatever sets a plan apart from those whose estimates have been compared with measurements."""
    card = card_named(device.name, registry.gpus.values())
    if not card or card.name not in MEASURED_CARDS:
        yield f"the {device.name}"
    elif untried := sorted({each.id for each in plan.bindings if not each.has_run}):
        yield from untried
    applies = {
        "several GPUs": plan.layout.ranks > 1,
        "separate prefill and decode": plan.disaggregation,
        "random arrivals": workload.rate,
        "an FP8 KV cache": plan.kv.dtype.startswith("fp8"),
        "LoRA (its cost is left out)": plan.lora,
        "deterministic mode (its cost is left out)": plan.deterministic,
    }
    yield from (name for name, holds in applies.items() if holds)
