"""What the hooks return: a backend's claims about itself, readable without importing its kernels."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import ClassVar

from core.api.needs import AttentionNeed, LinearNeed, MoENeed, Need, SpeculativeNeed
from core.api.offers import Offer
from core.api.requirements import Library, Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class KnownDefect:
    """Versions of a library that compute something wrongly. `auto` avoids them, and a pin is refused."""

    library: Library
    summary: str
    link: str
    fixed_in: str | None = None
    traits: Mapping[str, object] = field(default_factory=dict)
    """The needs that are affected, written as in an offer. A trait that is left out does not narrow them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Flag:
    """A command-line option of the backend's own. Its value arrives in `BuildContext.options[name]`."""

    name: str
    """In snake case; the flag is spelt with dashes."""
    help: str
    choices: Sequence[str]
    default: str
    aliases: Sequence[str] = ()
    """Other names for it on the command line, in snake case too."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    NEED: ClassVar[type[Need]]

    name: str
    priority: int
    """`auto` takes the highest that fits, and breaks ties by name."""
    offers: Sequence[Offer]
    factory: str
    """`module:attribute`, imported only once the backend is chosen, and called with `(need, context)`."""
    requires: Sequence[Library | Tool] = ()
    defects: Sequence[KnownDefect] = ()
    workspace_bytes: int = 0
    """Device memory that one instance keeps besides weights and caches."""
    flags: Sequence[Flag] = ()
    aliases: Sequence[str] = ()
    auto_on_gpu: bool = True
    """False for a backend so slow that a GPU host should be refused sooner than get it unasked."""
    auto_requires: Sequence[Library | Tool] = ()
    """What `auto` asks for besides, and a pin does not: prebuilt kernels, say, where a build takes an hour."""
    unbuilt_errors: Sequence[str] = ()
    """Names of the exceptions by which its library says that a kernel is not built, and may not be built here.

    `core verify` reports a case that raises one as not run.
    """
    has_run_on: Set[str] = frozenset()
    """The devices that it has really been run on. Reports say so when a plan takes it anywhere else."""
    measured_on: Set[str] = frozenset()
    """The devices on which its priority comes from timing it against other backends.

    On any other GPU, a plan notes that the ranking is unmeasured. To rank differently on one architecture, make a
    separate offer for that `device`, with a `priority` of its own.
    """


class QuantBackend(Backend):
    """Runs linear layers; its factory makes a `LinearKernel`."""

    NEED = LinearNeed


class MoEBackend(Backend):
    """Its factory makes a `MoEKernel`."""

    NEED = MoENeed


class AttentionBackend(Backend):
    """Its factory makes an `AttentionKernel`, an `MLAKernel` or a `SparseMLAKernel`, by the need's variant."""

    NEED = AttentionNeed


class SpeculativeBackend(Backend):
    """Its factory also takes the `DraftModel`, or None if there is none, and makes a `SpeculativeWorker`."""

    NEED = SpeculativeNeed
