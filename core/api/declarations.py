"""Backend declarations, which the plugin hooks return. The planner reads them without importing any kernels."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import ClassVar

from core.api.needs import (
    AttentionNeed,
    DispatchNeed,
    LinearNeed,
    LoRANeed,
    MoENeed,
    Need,
    RecurrentNeed,
    SpeculativeNeed,
)
from core.api.offers import Offer
from core.api.requirements import Library, Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class KnownDefect:
    """A known bug that makes some versions of a library compute wrong results.

    Where the defect applies, `auto` avoids the backend, and a pin of the backend is refused.
    """

    library: Library
    """The library that has the bug. Its `versions` are the affected ones."""
    summary: str
    """A short description of the bug, which the planner prints."""
    link: str
    """The URL of the bug report, which the planner prints."""
    fixed_in: str | None = None
    """The first version of the library without the bug, if there is one. The planner suggests upgrading to it."""
    traits: Mapping[str, object] = field(default_factory=dict)
    """The needs that the bug affects, written like an offer's traits. An omitted trait matches every value."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Flag:
    """A command-line flag that a backend adds. The backend reads its value from `BuildContext.options[name]`."""

    name: str
    """The flag's name in snake case. On the command line it is spelled with dashes."""
    help: str
    """The flag's help text."""
    choices: Sequence[str] = ()
    """The values that the flag accepts. With none, it accepts any text that passes `check`."""
    default: str
    """The value to use when the flag is not given."""
    aliases: Sequence[str] = ()
    """Other command-line names for the flag, also in snake case."""
    check: Callable[[str], object] | None = None
    """A function, such as `int`, that raises `ValueError` for an invalid value. The plan is then refused.

    Its result is not used: the backend always gets the text as it was typed.
    """


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The declaration of a backend: what it can run, what it requires, and where its code is.

    Use a subclass: `QuantBackend`, `MoEBackend`, `DispatchBackend`, `AttentionBackend`, `RecurrentBackend`,
    `LoRABackend` or `SpeculativeBackend`.
    """

    NEED: ClassVar[type[Need]]
    """The type of need that this kind of backend serves."""

    name: str
    """The name that pins and reports use for the backend. It must be unique among backends of its kind."""
    priority: int
    """The backend's rank. `auto` picks the highest priority among the backends that fit, and breaks ties by name."""
    offers: Sequence[Offer]
    """What the backend can run. It fits a need if any one of these offers covers the need."""
    factory: str
    """The `module:attribute` path of the callable that builds the kernel, which is called with `(need, context)`.

    Core imports it only after choosing this backend.
    """
    requires: Sequence[Library | Tool] = ()
    """The libraries and programs that must be installed for the backend to run."""
    defects: Sequence[KnownDefect] = ()
    """Known bugs in the backend's libraries, which rule it out for the affected versions and needs."""
    workspace_bytes: int = 0
    """The device memory that one kernel instance keeps besides weights and KV caches. The memory plan reserves it."""
    flags: Sequence[Flag] = ()
    """The command-line flags that the backend adds."""
    aliases: Sequence[str] = ()
    """Other names by which the backend can be pinned."""
    auto_on_gpu: bool = True
    """Whether `auto` may pick this backend on a GPU.

    Set it to False for a backend so slow that refusing to start is better than using it without a pin.
    """
    auto_requires: Sequence[Library | Tool] = ()
    """Extra requirements that apply when `auto` picks the backend, but not when it is pinned.

    An example is a package of prebuilt kernels, where compiling them would take an hour.
    """
    unbuilt_errors: Sequence[str] = ()
    """The names of the exceptions that the backend's library raises for a kernel that it lacks and may not compile.

    `core verify` reports a case that raises one of them as not run, rather than failed.
    """
    has_run_on: Set[str] = frozenset()
    """The devices that the backend has actually been run on. Reports say so when a plan uses it on any other."""
    measured_on: Set[str] = frozenset()
    """The devices on which `priority` comes from benchmarking this backend against the others.

    On any other GPU, the plan notes that the ranking is unmeasured. To rank differently on one architecture, make a
    separate offer for that `device`, with a `priority` of its own.
    """
    updatable: bool = False
    """Whether core may overwrite the kernel's weights in place. If not, weight updates are refused by its name.

    Core calls `prepare` again, and copies each tensor of the new result into the first. So `prepare` must return all
    that depends on the weights as tensors, in dataclasses, tuples, lists, dicts or partials that are otherwise the same
    for any weights. A kernel that gets weights with each call, as MLA's does, must keep nothing computed from them.
    """


class QuantBackend(Backend):
    """The declaration of a backend for linear layers, quantized or not. Its factory returns a `LinearKernel`."""

    NEED = LinearNeed
    """A quant backend's offers are matched against a `LinearNeed`."""


class MoEBackend(Backend):
    """The declaration of a backend for mixture-of-experts layers. Its factory returns a `MoEKernel`."""

    NEED = MoENeed
    """A MoE backend's offers are matched against a `MoENeed`."""


class DispatchBackend(Backend):
    """The declaration of an all-to-all backend for expert parallelism. Its factory returns a `Dispatcher`."""

    NEED = DispatchNeed
    """A dispatch backend's offers are matched against a `DispatchNeed`."""


class AttentionBackend(Backend):
    """The declaration of an attention backend.

    Its factory returns the kernel class of the need's `variant`, such as an `AttentionKernel` or an `MLAKernel`.
    """

    NEED = AttentionNeed
    """An attention backend's offers are matched against an `AttentionNeed`."""


class RecurrentBackend(Backend):
    """The declaration of a backend for Gated DeltaNet or Mamba-2 layers. Its factory returns a `RecurrentKernel`."""

    NEED = RecurrentNeed
    """A recurrent backend's offers are matched against a `RecurrentNeed`."""


class LoRABackend(Backend):
    """The declaration of a backend that applies LoRA adapters to linear layers. Its factory returns a `LoRAKernel`."""

    NEED = LoRANeed
    """A LoRA backend's offers are matched against a `LoRANeed`."""


@dataclass(frozen=True, kw_only=True)
class SpeculativeBackend(Backend):
    """The declaration of a speculative decoding algorithm.

    Its factory is called with `(need, context, draft)` and returns a `SpeculativeWorker`. `draft` is the `DraftModel`
    or `BlockDraftModel`, or None if the algorithm uses none.
    """

    NEED = SpeculativeNeed
    """A speculative backend's offers are matched against a `SpeculativeNeed`."""

    adaptive: bool = False
    """Whether core may shorten or skip the worker's drafts when they cost more time than they save.

    The worker must then implement `propose_chain`, and its `after_verify` must take any depth from 1 up.
    """
