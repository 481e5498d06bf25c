"""Which backend runs each site, and with which tuned tiles."""

from msgspec import Struct

from core.api import (
    ActivationQuant,
    AttentionNeed,
    DispatchNeed,
    GraphSupport,
    InputFormat,
    LinearNeed,
    LoRANeed,
    MoENeed,
    Phase,
    RecurrentNeed,
    Role,
    SpeculativeNeed,
)
from core.api.needs import AnyKind
from core.api.offers import Padding

AnyNeed = LinearNeed | MoENeed | DispatchNeed | AttentionNeed | RecurrentNeed | LoRANeed | SpeculativeNeed
ALL_TOKENS = (1, 2**31 - 1)
"""The token range of a backend that has its sites to itself."""


class Binding(Struct, frozen=True, kw_only=True):
    """The backend that the planner chose for one need, and all the sites that have that need."""

    role: Role
    need: AnyNeed
    sites: tuple[str, ...]
    layers: tuple[int, ...]
    backend: str
    plugin: str
    factory: str
    """The `module:attribute` of the callable that makes the backend's kernel or worker."""
    libraries: tuple[str, ...]
    """The libraries that the backend and its chosen offer require."""
    graph: GraphSupport
    activation_quant: ActivationQuant
    workspace_bytes: int
    has_run: bool
    """Whether the backend has ever been run on this kind of device."""
    tokens: tuple[int, int] = ALL_TOKENS
    """The fewest and the most tokens of the steps that the backend runs. Other bindings of the need cover the rest."""
    takes: InputFormat = "plain"
    updatable: bool = False
    """Whether the backend has declared that its weights may be overwritten in place."""
    padding: Padding = ()

    @property
    def kind(self) -> AnyKind:
        return self.need.KIND

    @property
    def id(self) -> str:
        """The backend's full name, as `KIND:NAME`."""
        return f"{self.kind}:{self.backend}"

    @property
    def weight_format(self) -> str | None:
        return self.need.weight_format if isinstance(self.need, LinearNeed | MoENeed) else None

    @property
    def sees_weights(self) -> bool:
        """Whether the kernel is given any of the model's weights. GQA kernels get only queries and the cache."""
        if isinstance(self.need, AttentionNeed):
            return self.need.variant != "gqa" or self.need.sinks
        return isinstance(self.need, LinearNeed | MoENeed | RecurrentNeed)

    @property
    def phase(self) -> Phase | None:
        return self.need.phase if isinstance(self.need, AttentionNeed | RecurrentNeed) else None


class Tuned(Struct, frozen=True):
    """One entry of a tuning table: the configuration that `core tune` found fastest for a shape and token count."""

    backend: str
    """The backend's full name, as `KIND:NAME`."""
    shape: str
    tokens: int
    knobs: dict[str, int]

    @property
    def key(self) -> tuple[str, str, int]:
        return self.backend, self.shape, self.tokens
