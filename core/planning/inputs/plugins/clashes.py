"""Name clashes between plugins: the names that a declaration claims, and what remains of it if it loses some.

A name that this project added after its first release yields to an installed plugin that has the same name.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from core.api import Backend, ChatFormat, GPUProfile, Offer, OneOf, TransferBackend, WeightFormat
from core.api.models import DraftFamily, ModelFamily
from core.planning.inputs.plugins.api_versions import amended
from core.planning.inputs.plugins.declarations import Declaration, names_of
from core.planning.inputs.plugins.released import FIRST_NAMES

_CATEGORIES = {
    "flag": "flag",
    "format": "weight format",
    "layout": "KV layout",
    "gpu": "GPU profile",
    "family": "model family",
    "architecture": "architecture",
    "draft": "draft family",
    "draft architecture": "draft architecture",
    "own draft": "own draft of the architecture",
    "tool_call": "tool-call format",
    "reasoning": "reasoning format",
}
_CATEGORY_NAMED_BY_TRAIT = {"weight_format": "format", "kv_layout": "layout"}


class Claim(NamedTuple):
    """A name that only one plugin can own: such as that of a backend, a flag or a model architecture."""

    category: str
    """What is named: a key of `_CATEGORIES`, or the kind of a backend."""
    name: str

    def __str__(self) -> str:
        return f"the {_CATEGORIES.get(self.category, f'{self.category} backend')} name {self.name!r}"

    def is_newer_in(self, plugin: str) -> bool:
        """Whether `plugin` is one of this project's own, and gained this name after the first release."""
        return plugin in FIRST_NAMES and f"{self.category}:{self.name}" not in FIRST_NAMES[plugin]


def claims_of(declaration: Declaration) -> list[Claim]:
    """List every name and alias of a declaration and of its flags, starting with the declaration's own name."""
    if isinstance(declaration, ChatFormat):
        return [Claim(declaration.kind, name) for name in names_of(declaration)]
    if isinstance(declaration, Backend):
        flags = [Claim("flag", name) for each in declaration.flags for name in names_of(each)]
        return [Claim(declaration.NEED.KIND, name) for name in names_of(declaration)] + flags
    if isinstance(declaration, ModelFamily | DraftFamily):
        own = Claim("family" if isinstance(declaration, ModelFamily) else "draft", declaration.name)
        return [own, *(_architecture_claim(declaration, name) for name in declaration.architectures)]
    if isinstance(declaration, GPUProfile):
        return [Claim("gpu", declaration.name)]
    if isinstance(declaration, TransferBackend):
        return [Claim("transfer", declaration.name)]
    return [Claim("format" if isinstance(declaration, WeightFormat) else "layout", declaration.name)]


def _architecture_claim(family: ModelFamily | DraftFamily, name: str) -> Claim:
    """One architecture can be served as a target, be a separate draft, and hold its own draft, by three plugins."""
    if isinstance(family, ModelFamily):
        return Claim("architecture", name)
    return Claim("own draft" if family.prefix_in_target else "draft architecture", name)


def without_names(declaration: Declaration, lost: Sequence[Claim]) -> Declaration | None:
    """Return what remains of a declaration once the `lost` names belong to another plugin, or None if nothing does.

    A lost alias or architecture is simply dropped. Offers stop naming a lost format or layout, because the other plugin
    may store its tensors differently under the same name.
    """
    if claims_of(declaration)[0] in lost:
        return None
    if isinstance(declaration, ModelFamily | DraftFamily):
        served = [name for name in declaration.architectures if _architecture_claim(declaration, name) not in lost]
        return amended(declaration, architectures=served) if served else None
    if isinstance(declaration, ChatFormat):
        return amended(declaration, aliases=[own.name for own in claims_of(declaration)[1:] if own not in lost])
    if not isinstance(declaration, Backend):
        return declaration
    if any(Claim("flag", each.name) in lost for each in declaration.flags):
        return None

    def kept(category: str, aliases: Sequence[str]) -> list[str]:
        return [name for name in aliases if Claim(category, name) not in lost]

    offers = list(_offers_without(declaration.offers, lost))
    flags = [amended(each, aliases=kept("flag", each.aliases)) for each in declaration.flags]
    aliases = kept(declaration.NEED.KIND, declaration.aliases)
    return amended(declaration, offers=offers, flags=flags, aliases=aliases) if offers else None


def _offers_without(offers: Sequence[Offer], lost: Sequence[Claim]) -> Iterator[Offer]:
    for offer in offers:
        narrowed: Mapping[str, OneOf] = {
            trait: OneOf(frozenset(name for name in offered.values if Claim(category, name) not in lost))
            for trait, category in _CATEGORY_NAMED_BY_TRAIT.items()
            if isinstance(offered := offer.traits.get(trait), OneOf)
        }
        if all(each.values for each in narrowed.values()):
            yield amended(offer, traits={**offer.traits, **narrowed})
