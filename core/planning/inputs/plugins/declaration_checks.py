"""Validates a plugin's declarations, with errors that name the cause."""

import re
from collections.abc import Iterable, Mapping, Set
from types import UnionType
from typing import get_args

from packaging.specifiers import SpecifierSet

from core.api import (
    ActivationQuant,
    AttentionNeed,
    Backend,
    ChatFormat,
    ChatFormatKind,
    Flag,
    GPUProfile,
    GraphSupport,
    InputFormat,
    KVLayout,
    Library,
    MoEBackend,
    Offer,
    Packing,
    QuantBackend,
    RecurrentBackend,
    Tool,
    TransferBackend,
    WeightFormat,
    dtype_bytes,
)
from core.api.models import DraftFamily, ModelFamily
from core.api.offers import accepted, neutral_values
from core.planning.inputs.plugins.declarations import Declaration, flag_objection, names_of, requirements_of
from core.planning.inputs.plugins.released import RELEASED_FLAGS
from core.planning.inputs.plugins.trait_checks import check_trait, expected_instead
from core.planning.settings import flag
from core.planning.wording import suggestion

_FIELDS: Mapping[str, tuple[type | UnionType, str]] = {
    **dict.fromkeys(["priority", "workspace_bytes", "memory_mib", "bandwidth_gb_s"], (int, "an integer")),
    **dict.fromkeys(["has_run_on", "measured_on", "variants"], (Set, "a set")),
    **dict.fromkeys(["kinds", "tiny_configs"], (Mapping, "a dict")),
    "template": (str, "a string"),
    **dict.fromkeys(
        ["aliases", "architectures", "choices", "unbuilt_errors", "spellings", "ignored_suffixes"],
        (list | tuple | Set, "a list"),
    ),
}
# Core's later flags yield to a plugin's. The first release did not reserve the two spellings of --cuda-graph-bs.
_RESERVED_FLAGS = (RELEASED_FLAGS[0].effective | {"--help"}) - {"--cuda-graph-bs", "--cuda-graph-bs-decode"}
_IMPORT_PATH = re.compile(r"[\w.]+(:[\w.]+)?")


def check_declaration(declaration: Declaration) -> None:
    """Raise an error that names the cause if the declaration is malformed."""
    _check_names(declaration)
    if isinstance(declaration, ChatFormat):
        _check_chat_format(declaration)
    _check_fields(declaration, declaration.name)
    if isinstance(declaration, Backend):
        _check_backend(declaration)
    elif isinstance(declaration, KVLayout):
        _check_layout(declaration)
    elif isinstance(declaration, ModelFamily | DraftFamily):
        _check_family(declaration)
    elif isinstance(declaration, GPUProfile):
        _check_profile(declaration)
    elif isinstance(declaration, TransferBackend):
        _check_requirements(declaration.requires, declaration.name)


def _check_names(declaration: Declaration) -> None:
    name = declaration.name
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name) or name == "auto":
        raise ValueError(f"{name!r} cannot be a name on a command line")
    if not isinstance(declaration, Backend | WeightFormat | KVLayout | ChatFormat | TransferBackend):
        return
    path = declaration.dequantize if isinstance(declaration, WeightFormat) else declaration.factory
    if not isinstance(path, str) or not _IMPORT_PATH.fullmatch(path):
        raise TypeError(f"{name} names its code as {path!r}, not as a string 'module:attribute'")


def _check_chat_format(declared: ChatFormat) -> None:
    if declared.kind not in get_args(ChatFormatKind):
        raise ValueError(f"the kind of {declared.name} is {declared.kind!r}, not 'tool_call' or 'reasoning'")
    if reserved := {"auto", "none"}.intersection(names_of(declared)):
        raise ValueError(f"a chat format cannot be called {min(reserved)}")


def _check_requirements(requirements: Iterable[object], owner: str) -> None:
    for each in requirements:
        if not isinstance(each, Library | Tool):
            raise TypeError(f"{owner} requires {each!r}, which is neither a Library nor a Tool")
        if isinstance(each, Library):
            SpecifierSet(each.versions)


def _check_fields(declared: Declaration | Offer | Flag, owner: str) -> None:
    """Check the types of a declaration's fields. An offer's field may be None, which inherits the backend's value."""
    for name, value in ((name, getattr(declared, name)) for name in _FIELDS if hasattr(declared, name)):
        kind, description = _FIELDS[name]
        if not (isinstance(value, kind) or (value is None and isinstance(declared, Offer))):
            raise TypeError(f"{name} of {owner} is {value!r}, not {description}")
    for spec in declared.tensors if isinstance(declared, WeightFormat) else ():
        try:
            dtype_bytes(spec.dtype or "float32")
        except KeyError:
            raise ValueError(f"the {spec.suffix} of {owner} has the unknown dtype {spec.dtype!r}") from None


def _check_family(family: ModelFamily | DraftFamily) -> None:
    is_fallback = isinstance(family, ModelFamily) and callable(family.fallback)
    if not (family.architectures or is_fallback) or not all(isinstance(each, str) for each in family.architectures):
        raise ValueError(f"the architectures of {family.name} are {family.architectures!r}, not one or more names")
    if not callable(family.describe):
        raise TypeError(f"describe of {family.name} is {family.describe!r}, not a function")
    if isinstance(family, ModelFamily):
        for name, config in family.tiny_configs.items():
            if not (isinstance(config, Mapping) and "model_type" in config):
                raise ValueError(f"the tiny config {name!r} of {family.name} is not a dict with a model_type")
    elif not family.kinds or any(kind == "none" or expected_instead("draft_kind", kind, str) for kind in family.kinds):
        raise ValueError(f"the kinds of {family.name} must be one or more names in lower case, other than 'none'")


def _check_profile(profile: GPUProfile) -> None:
    if not re.fullmatch(r"[a-z\d]+", profile.name) or profile.name == "all":
        raise ValueError(
            f"{profile.name!r} cannot name a GPU profile: use lower-case letters and digits, but not 'all'"
        )
    if not re.fullmatch(r"sm\d+", str(profile.architecture)):
        raise ValueError(f"the architecture of {profile.name} is {profile.architecture!r}, not one such as 'sm90'")
    if min(profile.memory_mib, profile.bandwidth_gb_s) <= 0:
        raise ValueError(f"the memory and the bandwidth of {profile.name} must be above 0")
    if profile.bf16_tflops < 0 or profile.link_gb_s <= 0:
        raise ValueError(f"the TFLOP/s of {profile.name} must not be negative, and its link's speed must be above 0")


def _check_offer_list(declared: Backend | KVLayout) -> None:
    if not isinstance(declared.offers, list | tuple) or not all(isinstance(each, Offer) for each in declared.offers):
        raise TypeError(f"the offers of {declared.name} are not a list of Offer")


def _check_layout(layout: KVLayout) -> None:
    _check_offer_list(layout)
    known = neutral_values(AttentionNeed, of_layout=True)
    for trait, offered in (each for offer in layout.offers for each in offer.traits.items()):
        if trait not in known:
            raise ValueError(f"the layout {layout.name} offers {trait}, but its traits are {', '.join(sorted(known))}")
        check_trait(trait, offered, AttentionNeed, layout.name)


def _check_backend(backend: Backend) -> None:
    neutral = neutral_values(backend.NEED)
    if not backend.offers:
        raise ValueError(f"{backend.name} has no offers")
    _check_offer_list(backend)
    for offer in backend.offers:
        _check_offer(backend, offer)
    for traits in [offer.traits for offer in backend.offers] + [defect.traits for defect in backend.defects]:
        if misplaced := backend.NEED.LAYOUT_TRAITS & traits.keys():
            raise ValueError(f"{backend.name} names {min(misplaced)}, which belongs in the offers of a KVLayout")
        if unknown := next((trait for trait in traits if trait not in neutral), None):
            raise ValueError(f"{backend.name} names the unknown trait {unknown}{suggestion(unknown, neutral)}")
        for trait, spec in traits.items():
            check_trait(trait, accepted(spec), backend.NEED, backend.name)
    _check_requirements(requirements_of(backend), backend.name)
    for each in backend.flags:
        _check_flag(backend, each)


def _check_offer(backend: Backend, offer: Offer) -> None:
    neutral = neutral_values(backend.NEED)
    _check_fields(offer, f"an offer of {backend.name}")
    if missing := [trait for trait, value in neutral.items() if not value.values and trait not in offer.traits]:
        raise ValueError(f"an offer of {backend.name} leaves out {', '.join(missing)}, which every need has")
    if unknown_flags := offer.when.keys() - {each.name for each in backend.flags}:
        raise ValueError(f"an offer of {backend.name} depends on {flag(min(unknown_flags))}, which is not its flag")
    if offer.graph not in get_args(GraphSupport):
        raise ValueError(f"an offer of {backend.name} has the unknown graph support {offer.graph!r}")
    if offer.activation_quant not in get_args(ActivationQuant):
        raise ValueError(f"an offer of {backend.name} rounds activations to the unknown {offer.activation_quant!r}")
    if offer.packing not in (None, *get_args(Packing)):
        raise ValueError(f"an offer of {backend.name} has the unknown packing {offer.packing!r}")
    if offer.packing and not isinstance(backend, QuantBackend | MoEBackend):
        raise ValueError(f"an offer of {backend.name} names a packing, which only linear and MoE kernels have")
    if offer.padding != ():
        _check_padding(backend, offer)
    if offer.takes not in get_args(InputFormat):
        raise ValueError(f"an offer of {backend.name} takes the unknown input format {offer.takes!r}")
    if offer.takes != "plain" and not (isinstance(backend, QuantBackend) and offer.activation_quant == "fp8"):
        raise ValueError(f"an offer of {backend.name} takes {offer.takes}, which is for linear kernels in fp8")
    if isinstance(backend, RecurrentBackend) and "tree" in offer.traits.get("mask", ()):
        raise ValueError(f"an offer of {backend.name} takes trees, which a RecurrentBatch cannot describe")


def _check_flag(backend: Backend, declared: Flag) -> None:
    _check_fields(declared, flag(declared.name))
    if taken := set(map(flag, names_of(declared))) & _RESERVED_FLAGS:
        raise ValueError(f"the flag {min(taken)} of {backend.name} is one of core's own")
    if declared.choices and declared.default not in declared.choices:
        raise ValueError(f"the default of {flag(declared.name)} is none of its choices")
    if objection := flag_objection(declared, declared.default):
        raise ValueError(f"the default of {flag(declared.name)} is invalid: {objection}")


def _check_padding(backend: Backend, offer: Offer) -> None:
    if offer.packing or not isinstance(backend, QuantBackend | MoEBackend):
        raise ValueError(f"an offer of {backend.name} has padding, which is for linear and MoE kernels that repack")
    pairs, count = offer.padding, 2 if isinstance(backend, MoEBackend) else 1
    is_shaped = isinstance(pairs, tuple) and [isinstance(it, tuple) and len(it) for it in pairs] == [2] * count
    if not (is_shaped and all(type(size) is int and size > 0 for pair in pairs for size in pair)):
        raise ValueError(f"an offer of {backend.name} has the padding {pairs!r}, not one like {((64, 64),) * count}")
