"""The machine that cases run on, and which offers and values cannot run there."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch

from core.api import CPU, GPUS, BuildContext, DraftKind, Offer
from core.errors import UsageError
from core.kernel_checks.causes import NotRun
from core.ops import load_ops
from core.ops.eager import ACTIVATIONS
from core.plan import KINDS
from core.planning.inputs.machine.host import Host, find_host
from core.planning.inputs.plugins.declarations import libraries_of
from core.planning.inputs.plugins.registry import Installed, Registry, discover
from core.planning.settings import Settings
from core.planning.solve.backends.matching import unmet_requirements

CONTEXT_LENGTH = 8192
MOST_SEQUENCES = 128
MOST_TOKENS = 2048
_IMITATED_FIRST = "sm90"


@dataclass(frozen=True, slots=True)
class Machine:
    """The installed plugins and the hardware that cases run on."""

    registry: Registry
    host: Host
    interprets: bool
    """Whether Triton's interpreter runs the kernels in place of a GPU."""

    @classmethod
    def find(cls, interpret: bool = False, cpu: bool = False) -> Self:
        """Detect this machine. With `interpret` or `cpu`, a GPU is ignored."""
        if interpret and os.environ.get("TRITON_INTERPRET") != "1":
            raise UsageError("to interpret kernels, set TRITON_INTERPRET=1 before Triton is imported")
        registry = discover()
        settings = Settings(model_path="", device="cpu" if interpret or cpu else "auto")
        return cls(registry, find_host(settings, registry), interpret)

    def __str__(self) -> str:
        return "Triton's interpreter" if self.interprets else str(self.host.device)

    def require_own_rounding(self) -> None:
        """Raise `NotRun` in the interpreter, where the order of a tile's sums depends on the tile's size."""
        if self.interprets:
            raise NotRun("the interpreter does not round as a GPU does")

    @property
    def has_gpu(self) -> bool:
        return self.host.device.architecture != CPU

    @property
    def batch_sizes(self) -> tuple[int, int]:
        """A small and a large token count. They are primes, so that no tile size divides them."""
        return (11, 67) if self.interprets else (17, 1031)

    @property
    def largest_batch(self) -> tuple[int, int]:
        """The most tokens and the most sequences that a case with large batches tries."""
        return (129, 9) if self.interprets else (MOST_TOKENS, MOST_SEQUENCES)

    def device_for(self, offer: Offer) -> str:
        """Return the architecture for an offer's needs: this machine's, or a GPU that the interpreter imitates."""
        own = self.host.device.architecture
        imitable = [_IMITATED_FIRST, *sorted(GPUS)] if self.interprets else []
        return next((each for each in imitable if each in offer.traits["device"]), own)

    def obstacles(self, installed: Installed, offer: Offer, *, named: bool) -> list[str]:
        """Return the reasons why none of an offer's cases can run here.

        A backend that the user `named` counts as pinned, so it runs even if its kernels take long to build.
        """
        backend = installed.backend
        if self.device_for(offer) not in offer.traits["device"]:
            return [f"it is for {offer.traits['device']}"]
        if self.interprets:
            if not KINDS[installed.kind].is_kernel:
                return ["a worker runs on a whole engine, which is not interpreted"]
            if others := set(libraries_of(backend, offer)) - {"torch", "triton"}:
                return [f"the kernels of {', '.join(sorted(others))} cannot be interpreted"]
        unasked = [] if named else unmet_requirements(backend.auto_requires, self.host)
        unmet = [f"it {each.text}" for each in unmet_requirements([*backend.requires, *offer.requires], self.host)]
        return unmet or [f"it {each.text} unless it is named" for each in unasked]

    def excludes(self, trait: str, value: Any) -> str | None:
        """Return the reason why no case on this machine can have this value, or None if one can."""
        installed = {"weight_format": self.registry.formats, "kv_layout": self.registry.layouts}
        if value not in installed.get(trait, [value]):
            return "no installed plugin declares it"
        if trait == "activation" and value not in ACTIVATIONS:
            return "core has no formula for it"
        if trait == "draft_kind" and value not in (*get_args(DraftKind), *self.registry.tiny_drafts):
            return "core has no tiny model of this kind"
        if self.interprets and value == "bfloat16":
            return "the interpreter computes it wrongly"
        return "it takes a GPU" if (trait, value) == ("overlap", True) and not self.has_gpu else None

    def context(self, dtype: str, options: Mapping[str, str]) -> BuildContext:
        """Return the `BuildContext` for a case's kernel. `options` overrides the defaults of the plugins' flags."""
        return BuildContext(
            device=torch.device("cuda", torch.cuda.current_device()) if self.has_gpu else torch.device("cpu"),
            dtype=getattr(torch, dtype),
            max_sequences=MOST_SEQUENCES,
            max_tokens=MOST_TOKENS,
            context_length=CONTEXT_LENGTH,
            fused_ops=self.has_gpu,
            options={name: each.default for name, each in self.registry.flags.items()} | dict(options),
            route=load_ops(self.has_gpu).route,
        )
