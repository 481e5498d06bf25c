"""Which versions of `core.api` this core accepts, and what a plugin's `ANY` means under each."""

from collections.abc import Mapping, Set
from copy import copy
from typing import Any, TypeVar

from core.api import ANY, API_VERSION, E4M3, Backend, KVLayout, Offer
from core.api.offers import Anything

OLDEST_API_VERSION = 1

VALUES_ADDED_IN: Mapping[int, Mapping[str, Set[str]]] = {
    1: {
        "activation": {"silu"},
        "draft_kind": {"none", "mtp", "eagle", "eagle3"},
        "dtype": {"float32", "float16", "bfloat16"},
        "index_rope": {"neox", "interleaved"},
        "kv_dtype": {"float32", "float16", "bfloat16", E4M3},
        "mask": {"chain", "tree"},
        "phase": {"prefill", "decode", "verify"},
        "output_gate": {"silu", "sigmoid"},
        "recurrent:mask": {"chain", "tree"},
        "recurrent:variant": {"gated_delta", "mamba2"},
        "rope": {"full", "partial", "none"},
        "routing": {"softmax", "softmax_renormalized", "sigmoid_biased"},
        "state_dtype": {"float32", "float16", "bfloat16"},
        "variant": {"gqa", "mla", "sparse_mla"},
    },
    2: {
        "activation": {"relu2", "gelu_tanh", "swiglu_oai"},
        "mask": {"block"},
        "recurrent:mask": set(),
        "recurrent:variant": set(),
        "variant": {"compressed", "block_sparse"},
    },
}
"""For each API version, the values that it added to the traits whose every value needs code of its own in a kernel.

A kernel cannot implement a value that did not exist when it was written, so `ANY` must not claim one. A key of the
form `KIND:TRAIT` applies to that kind of backend alone, in place of the plain key.
"""

_Declared = TypeVar("_Declared")
_Offering = TypeVar("_Offering", bound=Backend | KVLayout)


def api_version_of(plugin: object) -> int:
    """Return the version of `core.api` that a plugin was written for. Raises `ValueError` if it is unsupported."""
    version: int = getattr(plugin, "CORE_API_VERSION", 1)
    if version not in range(OLDEST_API_VERSION, API_VERSION + 1):
        older = f" and accepts versions from {OLDEST_API_VERSION}" if OLDEST_API_VERSION < API_VERSION else ""
        raise ValueError(
            f"it is written for version {version!r} of core.api, and this core has version {API_VERSION}{older}"
        )
    return version


def limited_to_version(declared: _Offering, version: int) -> _Offering:
    """Return a copy of a backend or layout in whose offers `ANY` means only the values that this API version had."""
    known: dict[str, frozenset[str]] = {}
    for added_in, added in VALUES_ADDED_IN.items():
        for trait, values in added.items():
            known[trait] = known.get(trait, frozenset()).union(values if added_in <= version else ())
    own = f"{declared.NEED.KIND if isinstance(declared, Backend) else 'attention'}:"
    known |= {key.removeprefix(own): values for key, values in known.items() if key.startswith(own)}

    def limited(offer: Offer) -> Offer:
        closed = {trait: Anything(values) for trait, values in known.items() if offer.traits.get(trait) == ANY}
        return amended(offer, traits={**offer.traits, **closed})

    return amended(declared, offers=list(map(limited, declared.offers)))


def amended(declared: _Declared, **fields: Any) -> _Declared:
    """Copy a declaration with these fields replaced. No constructor is called, since a subclass may have its own."""
    changed = copy(declared)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed
