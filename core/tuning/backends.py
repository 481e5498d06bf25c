"""Times every backend that fits a site against the others, so that a plan can give each the steps that it wins."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name

import torch
from msgspec.structs import replace

from core.engine.worker.startup.tuned import TunedChoices
from core.plan import ALL_TOKENS, KINDS, Binding, Plan
from core.planning.inputs.timings import Timing
from core.planning.solve.backends.selections import BackendSelection
from core.tuning.steps import TimedSteps
from core.tuning.trials import fault_of, make_kernel
from core.tuning.workers import Workers

_CHECKED_APART = ((513, ALL_TOKENS[1]), (65, 512), (1, 64))
"""The token ranges of a linear or MoE kernel that are checked in separate processes, so that they compile at once."""


@dataclass(frozen=True, slots=True)
class BackendTrial:
    """One backend on one need, with the plan's tuned tiles."""

    plan: Plan
    binding: Binding

    def __len__(self) -> int:
        return 1

    def parts(self) -> list["BackendTrial"]:
        """Divide the trial into some that check its steps between them."""
        if self.binding.phase:
            return [self]
        ranges = [
            each for each in _CHECKED_APART if each[0] <= self.plan.max_step_tokens * self.plan.layout.attention_dp
        ]
        return [BackendTrial(self.plan, replace(self.binding, tokens=each)) for each in ranges]

    @torch.inference_mode()
    def faults(self) -> list[str | None]:
        """Check every step against the reference, and return the first error message or None."""
        found = next(filter(None, (fault_of(each.check, self.plan.on_gpu) for each in self._steps())), None)
        torch.cuda.empty_cache()
        return [found]

    @torch.inference_mode()
    def timing(self) -> Timing:
        microseconds = {each.tokens: float(f"{each.seconds() * 1e6:.4g}") for each in self._steps()}
        torch.cuda.empty_cache()
        return Timing.of(self.binding.id, self.binding.need, microseconds)

    def _steps(self) -> TimedSteps:
        plan, binding = self.plan, self.binding
        kernel = make_kernel(plan, binding, partial(TunedChoices(plan.tuning).choose, binding.id))
        steps: TimedSteps = resolve_name(str(KINDS[binding.kind].timed_steps))(plan, binding, kernel)
        return steps


@dataclass(frozen=True, slots=True)
class Comparison:
    """The result for one shape: the timings of the backends that passed their checks, and the errors of the rest."""

    shape: tuple[str, str]
    timings: list[Timing]
    faults: dict[str, str]


def trials_by_shape(plan: Plan, selections: Sequence[BackendSelection]) -> list[list[BackendTrial]]:
    """List a trial of each backend, for every shape of the plan that more than one backend fits."""
    found: dict[tuple[str, str], list[BackendTrial]] = {}
    for selection in selections:
        need = selection.group.need
        if len(selection.contenders) > 1 and KINDS[need.KIND].timed_steps:
            found.setdefault(_shape(selection.contenders[0]), [BackendTrial(plan, b) for b in selection.contenders])
    return list(found.values())


def compare(shapes: Sequence[Sequence[BackendTrial]], jobs: int) -> Iterator[Comparison]:
    """Compile and check all the trials in `jobs` worker processes, then time them here, one shape after another."""
    with closing(Workers(jobs)) as workers:
        faults = iter(workers.faults([part for trials in shapes for each in trials for part in each.parts()]))
    for trials in shapes:
        failed = {each.binding.id: fault for each in trials for _ in each.parts() if (fault := next(faults)[0])}
        timings = [each.timing() for each in trials if each.binding.id not in failed]
        yield Comparison(_shape(trials[0].binding), timings, failed)


def _shape(binding: Binding) -> tuple[str, str]:
    return Timing.of(binding.id, binding.need, {}).shape
