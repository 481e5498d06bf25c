"""Plans a model under one parallel layout after another, and yields those that are servable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from core.plan import Plan
from core.planning.explain.planner import Planner
from core.planning.explain.result import CommandExtras
from core.planning.inputs.machine.hardware import device_of
from core.planning.inputs.model.tensors import weight_bytes
from core.planning.inputs.plugins.registry import Registry
from core.planning.problems import Problem
from core.planning.settings import Settings
from core.planning.solve.ranks.layouts import GPU_COUNTS, layouts

_HOPELESS_AFTER = 8
"""The number of layouts that must all have one same problem before it is taken to be no matter of layout."""


@dataclass(frozen=True, slots=True)
class Servable:
    """Settings that the planner accepts, and their plan."""

    settings: Settings
    plan: Plan


def planner_for_profiles(settings: Settings, registry: Registry, extras: CommandExtras) -> Planner:
    """Return a planner for hosts that have as many GPUs as a layout asks for."""
    variables = {name: value for name, value in extras.variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    return Planner(settings, registry, to_serve=False, checks_text=True, extras=replace(extras, variables=variables))


class LayoutWalk:
    """Walks through the layouts for the GPU profile of `settings`, from the fewest GPUs up."""

    def __init__(self, settings: Settings, planner: Planner, registry: Registry) -> None:
        self._settings, self._planner = settings, planner
        self._memory = device_of(registry.gpus[str(settings.gpu)]).memory
        self._planned: dict[tuple[int, ...], Servable | None] = {}
        self._refused: list[tuple[Settings, tuple[Problem, ...]]] = []

    def servable(self, counts: Sequence[int] = GPU_COUNTS) -> Iterator[Servable]:
        """Yield the servable layouts for each of these numbers of GPUs. Each is planned only when it is asked for."""
        settings = self._settings
        if not (stored := self._planner.stored(settings)) or any(each.comes_first for each in stored.problems):
            return
        # Quantizing at load leaves no less than a quarter of the weights.
        least = weight_bytes(stored.description, stored.formats, "bfloat16") / (4 if settings.quantization else 1)
        roomy = [count for count in counts if count * settings.pp_size * self._memory > least] or counts[-1:]
        for count in [settings.tp_size] if settings.tp_size > 1 else roomy:
            for attempt in layouts(settings, stored.description, count):
                if (sizes := _sizes(attempt)) not in self._planned:
                    self._planned[sizes] = self._plan(attempt)
                if servable := self._planned[sizes]:
                    yield servable
                elif self._is_hopeless():
                    return

    def closest(self) -> Settings:
        """Return the refused settings with the fewest problems. Plain TP by a power of two is the easiest to read."""

        def distance(refusal: tuple[Settings, tuple[Problem, ...]]) -> tuple[int, ...]:
            settings, problems = refusal
            return (
                len(problems),
                settings.tp_size.bit_count(),
                settings.pp_size,
                settings.attn_dp_size,
                settings.ep_size,
            )

        return min(reversed(self._refused), key=distance)[0] if self._refused else self._settings

    def _plan(self, attempt: Settings) -> Servable | None:
        while (outcome := self._planner.outcome(attempt)).problems:
            self._refused.append((attempt, outcome.problems))
            # If TP cannot shard the experts, try expert parallelism. It saves no memory, so retry only if every problem
            # suggests it.
            groups = [
                [e.value for e in each.edits if e.setting == "ep_size" and e.value > attempt.ep_size]
                for each in outcome.problems
            ]
            if self._settings.ep_size > 1 or not all(groups):
                return None
            attempt = structs.replace(attempt, ep_size=min(groups[0]))
        assert outcome.plan
        return Servable(attempt, outcome.plan)

    def _is_hopeless(self) -> bool:
        if any(self._planned.values()):
            return False
        messages = [{each.message for each in problems} for _, problems in self._refused]
        return len(messages) >= _HOPELESS_AFTER and bool(set.intersection(*messages))


def _sizes(settings: Settings) -> tuple[int, ...]:
    return settings.tp_size, settings.pp_size, settings.attn_dp_size, settings.ep_size
