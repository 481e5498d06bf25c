"""Planning from end to end: read the metadata and the host, negotiate, and look for fixes if refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.plan import Plan
from core.planning.explain.fixes import Fix
from core.planning.inputs.hardware import Device
from core.planning.problems import Problem
from core.planning.settings import Settings
from core.planning.solve.negotiation import BackendSelection


@dataclass(frozen=True, slots=True)
class CommandExtras:
    """What a command line held besides settings."""

    problems: tuple[Problem, ...] = ()
    """Every fix has all of their edits."""
    notes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """To go before the command of a fix."""
    spelt_out: frozenset[str] = frozenset()
    """The settings that the environment gives another default, so that a fix must always name them."""
    had_key: bool = False
    """The command gave an API key, which a fix must neither show nor lose."""


@dataclass(frozen=True, slots=True)
class PlanningResult:
    settings: Settings
    extras: CommandExtras
    device: Device
    plan: Plan | None
    record: Mapping[str, Any]
    """The plan's fields in JSON; empty without one."""
    selections: tuple[BackendSelection, ...]
    problems: tuple[Problem, ...]
    fixes: tuple[Fix, ...]
    notes: tuple[str, ...]
