"""Resolve a name given to `core verify` to the backends, formats, KV layouts and model families to check.

Weight formats and KV layouts are checked in the cases of the backends that read them. To verify one alone, it is
wrapped in a backend: core's torch kernels, with an offer of only that format or layout.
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
    ChatFormat,
    KVLayout,
    LatentKVCache,
    Offer,
    PagedKVCache,
    QuantBackend,
    TransferBackend,
)
from core.api.models import ModelFamily
from core.errors import UsageError
from core.planning.inputs.plugins.clashes import Claim, claims_of
from core.planning.inputs.plugins.declarations import names_of
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION, Installed, Registry, discover
from core.planning.wording import suggestion

_FLOATS = {"float32", "float16", "bfloat16"}
# A layout does not say which shapes it takes, so these are the commonest.
_LATENTS: dict[str, Any] = {"kv_heads": 1, "head_dim": 192, "latent_dim": 512, "rope_dim": 64, "value_dim": 128}
_SHAPES: dict[str, dict[str, Any]] = {
    "gqa": {"kv_heads": {1, 2}, "head_dim": {64, 128}},
    "compressed": {"kv_heads": 1, "head_dim": 512, "rope_dim": 64, "window": 128, "compress_ratio": {0, 128}},
    "block_sparse": {"kv_heads": {1, 2}, "head_dim": 128, "index_dim": 128, "index_topk": 2048, "index_block": 128},
    "mla": _LATENTS,
    "sparse_mla": _LATENTS | {"index_topk": 2048, "index_heads": 64, "index_dim": 128},
}


@dataclass(frozen=True, slots=True)
class Storage(Installed):
    """A weight format or a KV layout, wrapped as a backend so that it can be verified alone."""

    @property
    def trait(self) -> str:
        return "weight_format" if self.kind == "quant" else "kv_layout"

    @property
    def id(self) -> str:
        return f"{'format' if self.kind == 'quant' else 'layout'}:{self.backend.name}"


def subjects_named(registry: Registry, name: str) -> list[Installed]:
    """Return the backends of this name, or else the weight format, KV layout or whole plugin of this name.

    A layout that installed backends read resolves to those backends, since only they know the shapes that it must hold.
    """
    if any(registry.find(each.kind, name.removeprefix(f"{each.kind}:")) for each in registry.backends):
        return registry.named(name)
    plugin = canonicalize_name(name)
    found = [each for each in registry.backends if canonicalize_name(each.plugin) == plugin]
    for each in _storage(registry):
        is_brought = canonicalize_name(each.plugin) == plugin and not _readers(each, found)
        if is_brought or name in (each.id, each.backend.name):
            found += _readers(each, registry.backends) if _has_backends(each, registry) else [each]
    if found or families_named(registry, name) or chat_formats_named(registry, name) or transfers_named(registry, name):
        return found
    prefix = name.partition(":")[0]
    chat_formats = {each.name for each in registry.chat_formats}
    if installed := {"family": registry.families, "chat": chat_formats, "transfer": registry.transfers}.get(prefix):
        known = [f"{prefix}:{each}" for each in sorted(installed)]
        message = f"{name} is not installed{suggestion(name, known)}; installed are {', '.join(known)}"
        raise UsageError("\n".join([message, *registry.failures]))
    return registry.named(name)  # This raises an error that lists the known names.


def families_named(registry: Registry, name: str) -> list[ModelFamily]:
    """Return the model family called NAME or family:NAME, or those of the plugin distribution of this name."""
    return [
        each
        for each in registry.families.values()
        if name.removeprefix("family:") == each.name or canonicalize_name(name) == _plugin_of(registry, each)
    ]


def outside_families(registry: Registry) -> list[ModelFamily]:
    """Return the model families that plugins add to core's own."""
    return [each for each in registry.families.values() if _plugin_of(registry, each) != CORE_DISTRIBUTION]


def chat_formats_named(registry: Registry, name: str) -> list[ChatFormat]:
    """Return the chat formats of either kind called chat:NAME, or those of the plugin distribution of this name.

    A bare NAME selects only a plugin's formats, because built-in ones share names with model families.
    """
    return [
        each
        for each in registry.chat_formats
        if name in (f"chat:{own}" for own in names_of(each))
        or canonicalize_name(name) == _plugin_of(registry, each)
        or (name in names_of(each) and each in outside_chat_formats(registry))
    ]


def outside_chat_formats(registry: Registry) -> list[ChatFormat]:
    """Return the chat formats that plugins add to core's own."""
    return [each for each in registry.chat_formats if _plugin_of(registry, each) != CORE_DISTRIBUTION]


def transfers_named(registry: Registry, name: str) -> list[TransferBackend]:
    """Return the transfer backend called NAME or transfer:NAME, or those of the plugin distribution of this name."""
    return [
        each
        for own, each in registry.transfers.items()
        if name.removeprefix("transfer:") == own
        or canonicalize_name(name) == canonicalize_name(registry.transfer_plugins[own])
    ]


def ids_named(registry: Registry, name: str) -> set[str]:
    """Return what `Report.backend` is for each of the things that a name selects."""
    families = {f"family:{each.name}" for each in families_named(registry, name)}
    chat_formats = {f"chat:{each.name}" for each in chat_formats_named(registry, name)}
    transfers = {f"transfer:{each.name}" for each in transfers_named(registry, name)}
    return families | chat_formats | transfers | {each.id for each in subjects_named(registry, name)}


def _plugin_of(registry: Registry, declared: ModelFamily | ChatFormat) -> str:
    # Core's own have no entry in `owners`, since they would yield their names.
    return canonicalize_name(registry.owners.get(claims_of(declared)[0], CORE_DISTRIBUTION))


def left_out(registry: Registry, subjects: Sequence[Installed]) -> list[Installed]:
    """Return the formats and layouts that the subjects' plugins declare, but that no subject would check."""
    has_all = all(each in subjects for each in registry.backends)
    plugins = {each.plugin for each in subjects if not isinstance(each, Storage)} - {CORE_DISTRIBUTION}
    return [
        each
        for each in _storage(registry)
        if (has_all or each.plugin in plugins) and not _readers(each, subjects) and not _has_backends(each, registry)
    ]


def make_reader(need: AttentionNeed, context: BuildContext) -> Any:
    """Build core's torch attention kernel for a layout, or return None if it cannot read the layout's caches."""
    registry = discover()
    cache = resolve_name(registry.layouts[need.kv_layout].factory)(need, context, 1)
    if not isinstance(cache, PagedKVCache | LatentKVCache):
        return None
    return resolve_name(registry.named("attention:torch")[0].backend.factory)(need, context)


def _has_backends(storage: Storage, registry: Registry) -> bool:
    """Whether `storage` is a KV layout that some installed backend reads."""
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
