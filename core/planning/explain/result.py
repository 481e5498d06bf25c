"""`PlanningResult`, which is what the planner returns, and the parts of a command line that travel with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.plan import Plan
from core.planning.explain.fixes import Fix
from core.planning.explain.remedies import PlanWarning
from core.planning.inputs.machine.hardware import Device
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.model.updates import UpdateChecker
from core.planning.problems import Problem
from core.planning.settings import Settings
from core.planning.solve.backends.selections import BackendSelection
from core.planning.solve.features.pairing import Peer


@dataclass(frozen=True, slots=True)
class CommandExtras:
    """What a command line held besides its `Settings`, which the report and its fixes must take into account."""

    problems: tuple[Problem, ...] = ()
    """Problems found while parsing, such as unsupported SGLang flags. Every fix includes all of their edits."""
    notes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables from a pasted command, which are repeated before the command of each fix."""
    spelt_out: frozenset[str] = frozenset()
    """Settings whose default an environment variable changes, so that a fix must always give them explicitly."""
    keys: tuple[str, ...] = ()
    """The flags by which the command gave API keys, which a fix must neither show nor lose."""
    peer: Peer | None = None
    """The worker that this one must be able to serve with, from `--peer`."""


@dataclass(frozen=True, slots=True)
class PlanningResult:
    """Everything that planning one command produced: a plan, or problems and their fixes, and notes either way."""

    settings: Settings
    extras: CommandExtras
    device: Device
    plan: Plan | None
    """The plan, or None if the command is refused."""
    record: Mapping[str, Any]
    """The plan's fields as JSON, or an empty mapping if the command is refused."""
    selections: tuple[BackendSelection, ...]
    """How the backend was selected for each group of sites, for `--explain`."""
    problems: tuple[Problem, ...]
    fixes: tuple[Fix, ...]
    notes: tuple[str, ...]
    stored: StoredModel | None = None
    """The whole target model, as its checkpoint stores it. The plan describes only one rank's shard."""
    warnings: tuple[PlanWarning, ...] = ()
    """Where a servable plan falls short. Each message is among `notes` too."""

    def update_checker(self) -> UpdateChecker:
        """Return what checks weight updates against the planned model."""
        assert self.plan and self.stored, "the command was refused"
        return UpdateChecker(self.stored, self.plan.towers)
