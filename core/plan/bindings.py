"""Which backend runs each site, and with which tuned tiles."""

from msgspec import Struct

from core.api import (
    ActivationQuant,
    AttentionNeed,
    GraphSupport,
    Kind,
    LinearNeed,
    MoENeed,
    Phase,
    Role,
    SpeculativeNeed,
)

AnyNeed = LinearNeed | MoENeed | AttentionNeed | SpeculativeNeed


class Binding(Struct, frozen=True, kw_only=True):
    """The backend of all sites that have one need."""

    role: Role
    need: AnyNeed
    sites: tuple[str, ...]
    layers: tuple[int, ...]
    backend: str
    plugin: str
    factory: str
    libraries: tuple[str, ...]
    """Those that the backend and its chosen offer require."""
    graph: GraphSupport
    activation_quant: ActivationQuant
    workspace_bytes: int
    has_run: bool
    """On this kind of device."""

    @property
    def kind(self) -> Kind:
        return self.need.KIND

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.backend}"

    @property
    def weight_format(self) -> str | None:
        return self.need.weight_format if isinstance(self.need, LinearNeed | MoENeed) else None

    @property
    def phase(self) -> Phase | None:
        return self.need.phase if isinstance(self.need, AttentionNeed) else None


class Tuned(Struct, frozen=True):
    """What `core tune` found fastest for one of a backend's choices."""

    backend: str
    """As KIND:NAME."""
    shape: str
    tokens: int
    knobs: dict[str, int]

    @property
    def key(self) -> tuple[str, str, int]:
        return self.backend, self.shape, self.tokens
