"""What a backend accepts, as data, so that a refusal can show both sides of every mismatch."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from textwrap import shorten
from typing import Any, Literal

from msgspec.structs import fields

from core.api.needs import CPU, GPUS, Need
from core.api.requirements import Library, Tool

GraphSupport = Literal["none", "host_planned", "device_lengths"]
"""Whether `run` can be captured in a CUDA graph, and whether a replay needs exact lengths on the host."""
ActivationQuant = Literal["none", "fp8", "nvfp4"]
"""The coarsest format that a kernel rounds activations to. With `none` it is weight-only."""


@dataclass(frozen=True, slots=True)
class OneOf:
    values: frozenset[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __str__(self) -> str:
        # Shorter first, which puts 64 before 128 and sm90 before sm100.
        return ", ".join(sorted(map(str, self.values), key=lambda text: (len(text), text)))


@dataclass(frozen=True, slots=True)
class MultipleOf:
    step: int
    up_to: int | None = None

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int) and value % self.step == 0 and (self.up_to is None or value <= self.up_to)

    def __str__(self) -> str:
        return f"multiples of {self.step}" + ("" if self.up_to is None else f" up to {self.up_to}")


@dataclass(frozen=True, slots=True)
class Between:
    """Both bounds are included."""

    low: float
    high: float

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low} to {self.high}"


@dataclass(frozen=True, slots=True)
class Anything:
    """The type of `ANY`. For a trait such as `routing` or `mask`, it means the values of the plugin's API version."""

    known: frozenset[Any] | None = None
    """Those values. Core fills them in as it loads the plugin; None sets no limit."""

    def __contains__(self, value: Any) -> bool:
        return self.known is None or value in self.known

    def __str__(self) -> str:
        return "any"


ANY = Anything()
Accepted = OneOf | MultipleOf | Between | Anything


def accepted(spec: object) -> Accepted:
    """Read the shorthands: a set accepts its members, and a plain value accepts itself."""
    if isinstance(spec, Accepted):
        return spec
    return OneOf(frozenset(spec if isinstance(spec, Set | list | tuple) else [spec]))


@cache
def neutral_values(need_type: type[Need]) -> Mapping[str, OneOf]:
    """Every trait of a kind, with what an offer accepts by leaving it out: its default, or else nothing."""
    return {
        field.name: OneOf(frozenset() if field.required else frozenset([field.default]))
        for field in fields(need_type)
        if field.name not in need_type.PARAMETERS
    }


@dataclass(frozen=True, slots=True)
class Mismatch:
    trait: str
    needed: object
    offered: Accepted

    def __str__(self) -> str:
        offered = self.offered
        if isinstance(offered, Anything) and offered.known is not None:
            offered = OneOf(offered.known)
        return f"{self.trait.replace('_', ' ')} {self.needed} (it takes {offered})"


class Offer:
    """One region of needs that a backend serves, with a keyword for each trait.

        Offer(device={"sm90"}, dtype="bfloat16", head_dim=MultipleOf(64), kv_heads=ANY, ...)

    `check` is a pure function for limits that span traits; it returns its reasons to decline, and is only
    asked about needs whose traits all match. Within this region, `priority`, `has_run_on` and `workspace_bytes` replace
    the backend's own.

    A backend whose flags choose among kernels makes offers for each. `when` gives the values of those flags under
    which this one stands, written as traits are, and `requires` is what it needs besides the backend's own list.
    """

    def __init__(
        self,
        *,
        graph: GraphSupport = "none",
        activation_quant: ActivationQuant = "none",
        check: Callable[[Any], Iterable[str]] | None = None,
        priority: int | None = None,
        has_run_on: Set[str] | None = None,
        workspace_bytes: int | None = None,
        when: Mapping[str, object] | None = None,
        requires: Sequence[Library | Tool] = (),
        **traits: object,
    ) -> None:
        self.graph = graph
        self.activation_quant = activation_quant
        self.check = check
        self.priority = priority
        self.has_run_on = has_run_on
        self.workspace_bytes = workspace_bytes
        self.when: Mapping[str, Accepted] = {name: accepted(spec) for name, spec in (when or {}).items()}
        self.requires = requires
        self.traits: Mapping[str, Accepted] = {name: accepted(spec) for name, spec in traits.items()}

    @property
    def devices(self) -> frozenset[str]:
        """Among those that core knows."""
        return frozenset(each for each in (CPU, *GPUS) if each in self.traits["device"])

    @property
    def summary(self) -> str:
        """What tells it from a backend's other offers."""
        telling = ("algorithm", "weight_format", "variant", "phase", "mask")
        parts = [
            f"{name.replace('_', ' ')} {shorten(str(self.traits[name]), 60, placeholder=' ...')}"
            for name in telling
            if name in self.traits
        ]
        return "; ".join(parts + [f"--{name.replace('_', '-')} {values}" for name, values in self.when.items()])

    def objections(self, need: Need) -> list[Mismatch | str]:
        """Every reason why this offer does not cover the need; none if it does."""
        mismatches: list[Mismatch | str] = [
            Mismatch(trait, needed, offered)
            for trait, neutral in neutral_values(type(need)).items()
            if (needed := getattr(need, trait)) not in (offered := self.traits.get(trait, neutral))
        ]
        if mismatches or not self.check:
            return mismatches
        reasons = self.check(need)
        return [reasons] if reasons and isinstance(reasons, str) else list(reasons)
