"""What a name given to `core verify` stands for.

Weight formats and KV layouts are checked in the cases of the backends that read them. One that is to be verified by
itself is given a backend: core's torch kernels, with an offer of that format or layout alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from packaging.utils import canonicalize_name

from core.api import (
    ANY,
    E4M3,
    AttentionBackend,
    AttentionNeed,
    BuildContext,
    KVLayout,
    LatentKVCache,
    Offer,
    PagedKVCache,
    QuantBackend,
)
from core.planning.inputs.clashes import Claim
from core.planning.inputs.registry import CORE_DISTRIBUTION, Installed, Registry, discover

_FLOATS = {"float32", "float16", "bfloat16"}
# A layout does not say which shapes it takes, so these are the commonest.
_LATENTS: dict[str, Any] = {"kv_heads": 1, "head_dim": 192, "latent_dim": 512, "rope_dim": 64, "value_dim": 128}
_SHAPES: dict[str, dict[str, Any]] = {
    "gqa": {"kv_heads": {1, 2}, "head_dim": {64, 128}},
    "mla": _LATENTS,
    "sparse_mla": _LATENTS | {"index_topk": 2048, "index_heads": 64, "index_dim": 128},
}


@dataclass(frozen=True, slots=True)
class Storage(Installed):
    """A weight format or a KV layout, in the guise of a backend."""

    @property
    def trait(self) -> str:
        return "weight_format" if self.kind == "quant" else "kv_layout"

    @property
    def id(self) -> str:
        return f"{'format' if self.kind == 'quant' else 'layout'}:{self.backend.name}"


def subjects_named(registry: Registry, name: str) -> list[Installed]:
    """The backends of this name; or else the weight format, the KV layout, or all that a plugin of this name brings.

    A layout that backends read stands for those backends, since only they know the shapes that it must hold.
    """
    if any(registry.find(each.kind, name.removeprefix(f"{each.kind}:")) for each in registry.backends):
        return registry.named(name)
    plugin = canonicalize_name(name)
    found = [each for each in registry.backends if canonicalize_name(each.plugin) == plugin]
    for each in _storage(registry):
        is_brought = canonicalize_name(each.plugin) == plugin and not _readers(each, found)
        if is_brought or name in (each.id, each.backend.name):
            found += _readers(each, registry.backends) if _has_backends(each, registry) else [each]
    return found or registry.named(name)  # Which raises, with the names that there are.


def left_out(registry: Registry, subjects: Sequence[Installed]) -> list[Installed]:
    """The subjects to add, so that every format and layout that an outside plugin brings is verified with it."""
    has_all = all(each in subjects for each in registry.backends)
    plugins = {each.plugin for each in subjects if not isinstance(each, Storage)} - {CORE_DISTRIBUTION}
    return [
        each
        for each in _storage(registry)
        if (has_all or each.plugin in plugins) and not _readers(each, subjects) and not _has_backends(each, registry)
    ]


def make_reader(need: AttentionNeed, context: BuildContext) -> Any:
    """Core's torch kernel, if the layout's caches are of a kind that it can read; and otherwise None."""
    registry = discover()
    cache = resolve_name(registry.layouts[need.kv_layout].factory)(need, context, 1)
    if not isinstance(cache, PagedKVCache | LatentKVCache):
        return None
    return resolve_name(registry.named("attention:torch")[0].backend.factory)(need, context)


def _has_backends(storage: Storage, registry: Registry) -> bool:
    """Whether it is a layout that some installed backend reads."""
    return storage.kind == "attention" and bool(_readers(storage, registry.backends))


def _readers(storage: Storage, backends: Sequence[Installed]) -> list[Installed]:
    def reads(offer: Offer) -> bool:
        return storage.backend.name in offer.traits.get(storage.trait, ())

    return [each for each in backends if any(map(reads, each.backend.offers))]


def _storage(registry: Registry) -> Iterator[Storage]:
    for name in registry.formats:
        offer = Offer(device=ANY, dtype=_FLOATS, weight_format=name, rows=ANY, columns=ANY)
        factory = registry.named("quant:torch")[0].backend.factory
        linear = QuantBackend(name=name, priority=0, offers=[offer], factory=factory)
        yield Storage(linear, registry.owners.get(Claim("format", name), ""))
    for name, layout in registry.layouts.items():
        offers = list(_layout_offers(layout))
        attention = AttentionBackend(name=name, priority=0, offers=offers, factory=f"{__name__}:make_reader")
        yield Storage(attention, registry.owners.get(Claim("layout", name), ""))


def _layout_offers(layout: KVLayout) -> Iterator[Offer]:
    for variant in sorted(layout.variants & _SHAPES.keys()):
        yield Offer(
            device=ANY,
            dtype=_FLOATS,
            kv_dtype={*_FLOATS, E4M3},
            check=AttentionNeed.require_uniform_dtype,
            kv_layout=layout.name,
            variant=variant,
            phase="decode",
            group_size=2,
            page_size=16,
            **_SHAPES[variant],
        )
