"""Offers: the needs that a backend accepts. They are data, so a refusal can show both sides of every mismatch."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from textwrap import shorten
from typing import Any, Literal

from msgspec.structs import fields

from core.api.needs import CPU, GPUS, Need
from core.api.requirements import Library, Tool

GraphSupport = Literal["none", "host_planned", "device_lengths"]
"""Whether a kernel's `run` can be captured in a CUDA graph.

- `none`: it cannot be captured.
- `host_planned`: it can, but `plan` must see the exact sequence lengths on the host before each replay.
- `device_lengths`: it can, and it needs no exact lengths on the host.
"""
ActivationQuant = Literal["none", "fp8", "nvfp4"]
"""The lowest-precision format that a kernel quantizes activations to. `none` means that it is weight-only."""
Padding = tuple[tuple[int, int], ...]
"""For each weight matrix of a layer, the multiples to which a kernel rounds up its rows and its columns."""
Packing = Literal["stored"]
"""A layout of prepared weights that backends can share, so that each runs the steps in which it is the fastest.

- `stored`: `prepare` changes none of the format's tensors, and keeps the largest itself or a view of it, never a copy.
"""
InputFormat = Literal["plain", "fp8_row_major", "fp8_column_major"]
"""The form in which a linear kernel takes its input from the norm or activation before it, saving a pass over memory.

- `plain`: in the activations' dtype, through `LinearKernel.run`.
- `fp8_row_major`: a `QuantizedInput` whose scales are contiguous.
- `fp8_column_major`: a `QuantizedInput` that is padded to a multiple of 16 tokens, and whose scales are contiguous when
  transposed. The padding holds anything, even NaN.
"""


@dataclass(frozen=True, slots=True)
class OneOf:
    """A trait constraint that accepts the listed values. In an `Offer`, a plain value or a set is shorthand for it."""

    values: frozenset[Any]
    """The accepted values."""

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __str__(self) -> str:
        # Shorter first, which puts 64 before 128 and sm90 before sm100.
        return ", ".join(sorted(map(str, self.values), key=lambda text: (len(text), text)))


@dataclass(frozen=True, slots=True)
class MultipleOf:
    """A trait constraint that accepts the integer multiples of `step`, optionally up to a limit."""

    step: int
    """The number that an accepted value must be divisible by."""
    up_to: int | None = None
    """The largest accepted value, or None for no limit."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int) and value % self.step == 0 and (self.up_to is None or value <= self.up_to)

    def __str__(self) -> str:
        return f"multiples of {self.step}" + ("" if self.up_to is None else f" up to {self.up_to}")


@dataclass(frozen=True, slots=True)
class Between:
    """A trait constraint that accepts the numbers from `low` to `high`, inclusive."""

    low: float
    """The smallest accepted value."""
    high: float
    """The largest accepted value."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low} to {self.high}"


@dataclass(frozen=True, slots=True)
class Anything:
    """The type of `ANY`, the trait constraint that accepts every value."""

    known: frozenset[Any] | None = None
    """The values that the trait had in the plugin's API version, or None for no limit. Core sets this on load."""

    def __contains__(self, value: Any) -> bool:
        return self.known is None or value in self.known

    def __str__(self) -> str:
        return "any"


ANY = Anything()
"""The trait constraint that accepts every value.

For an enumerated trait such as `routing` or `mask`, it accepts the values that existed in the plugin's
`CORE_API_VERSION`, so a value added later never reaches an older plugin.
"""
Accepted = OneOf | MultipleOf | Between | Anything
"""Any trait constraint. Test a value against it with `in`."""


def accepted(spec: object) -> Accepted:
    """Convert an offer's shorthand to a constraint: a set, list or tuple accepts its members, and a value itself."""
    if isinstance(spec, Accepted):
        return spec
    return OneOf(frozenset(spec if isinstance(spec, Set | list | tuple) else [spec]))


@cache
def neutral_values(need_type: type[Need], of_layout: bool = False) -> Mapping[str, OneOf]:
    """Map each trait of a need type to what an offer accepts by omitting it: its default, or nothing if it has none.

    These are the traits of a backend's offers, or with `of_layout` those of a layout's. `JOINT_TRAITS` are in both.
    """
    return {
        field.name: OneOf(frozenset() if field.required else frozenset([field.default]))
        for field in fields(need_type)
        if field.name not in need_type.PARAMETERS
        and (field.name in need_type.JOINT_TRAITS or (field.name in need_type.LAYOUT_TRAITS) == of_layout)
    }


@dataclass(frozen=True, slots=True)
class Mismatch:
    """A trait whose needed value an offer does not accept."""

    trait: str
    """The name of the need's field."""
    needed: object
    """The value that the need has."""
    offered: Accepted
    """The values that the offer accepts."""

    def __str__(self) -> str:
        offered = self.offered
        if self.trait == "batch_invariant":
            return f"{'in' if self.needed else 'outside'} deterministic mode"
        if self.trait == "routed":
            return f"on tokens that are {'already' if self.needed else 'not yet'} routed"
        if isinstance(offered, Anything) and offered.known is not None:
            offered = OneOf(offered.known)
        return f"{self.trait.replace('_', ' ')} {self.needed} (it takes {offered})"


class Offer:
    """A set of needs that a backend can serve, with one keyword argument for each trait (field of the need).

        Offer(device={"sm90"}, dtype="bfloat16", head_dim=MultipleOf(64), kv_heads=ANY, ...)

    A trait takes a value, a set of values, `MultipleOf`, `Between` or `ANY`. An omitted trait accepts only the field's
    default. For linear layers, `rows` is the number of output features and `columns` the number of input features.

    The other keyword arguments are described under the attributes of the same names.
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
        packing: Packing | None = None,
        takes: InputFormat = "plain",
        updatable: bool | None = None,
        padding: Padding = (),
        **traits: object,
    ) -> None:
        self.graph = graph
        """Whether the kernel can be captured in a CUDA graph, for the needs that this offer covers."""
        self.activation_quant = activation_quant
        """The format that the kernel quantizes activations to. It widens the tolerance of the numerical checks."""
        self.check = check
        """A pure function for limits that involve several traits. It takes a need and returns its reasons to decline.

        It is called only for needs whose traits all match.
        """
        self.priority = priority
        """Overrides `Backend.priority` for the needs that this offer covers, unless it is None."""
        self.has_run_on = has_run_on
        """Overrides `Backend.has_run_on` for the needs that this offer covers, unless it is None."""
        self.workspace_bytes = workspace_bytes
        """Overrides `Backend.workspace_bytes` for the needs that this offer covers, unless it is None."""
        self.when: Mapping[str, Accepted] = {name: accepted(spec) for name, spec in (when or {}).items()}
        """The values of the backend's own flags under which this offer applies, by `Flag.name`, written like traits.

        A backend whose flags select among kernels makes separate offers for each kernel.
        """
        self.requires = requires
        """The libraries and programs that this offer requires in addition to `Backend.requires`."""
        self.packing = packing
        """How a linear or MoE kernel holds the weights. None means a layout of its own, which it shares with none."""
        self.takes = takes
        """The quantized input that a linear kernel's `run_quantized` takes. `run` must still take a plain one."""
        self.updatable = updatable
        """Overrides `Backend.updatable` for the needs that this offer covers, unless it is None."""
        self.padding = padding
        """The multiples of `(rows, columns)` to which `prepare` pads each matrix, so that the plan counts the memory.

        A linear kernel gives one pair. A MoE kernel gives two: for the fused gate and up matrix, and for down.
        """
        self.traits: Mapping[str, Accepted] = {name: accepted(spec) for name, spec in traits.items()}
        """The accepted values of each trait that the offer names."""

    @property
    def devices(self) -> frozenset[str]:
        """The devices that this offer accepts, out of `CPU` and `GPUS`."""
        return frozenset(each for each in (CPU, *GPUS) if each in self.traits["device"])

    @property
    def summary(self) -> str:
        """A short description that distinguishes this offer from the backend's other offers, for reports."""
        distinguishing = ("algorithm", "weight_format", "variant", "phase", "mask")
        parts = [
            f"{name.replace('_', ' ')} {shorten(str(self.traits[name]), 60, placeholder=' ...')}"
            for name in distinguishing
            if name in self.traits
        ]
        parts += ["batch-invariant"] * (True in self.traits.get("batch_invariant", ()))
        return "; ".join(parts + [f"--{name.replace('_', '-')} {values}" for name, values in self.when.items()])

    def objections(self, need: Need, *, of_layout: bool = False) -> list[Mismatch | str]:
        """Return every reason why this offer does not cover `need`. The list is empty if it does.

        With `of_layout`, this is a `KVLayout`'s offer, which is matched against only the traits that layouts have.
        """
        mismatches: list[Mismatch | str] = [
            Mismatch(trait, needed, offered)
            for trait, neutral in neutral_values(type(need), of_layout).items()
            if (needed := getattr(need, trait)) not in (offered := self.traits.get(trait, neutral))
        ]
        if mismatches or not self.check:
            return mismatches
        reasons = self.check(need)
        return [reasons] if reasons and isinstance(reasons, str) else list(reasons)
