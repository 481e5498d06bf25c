"""Collects one plugin's declarations from its hooks, and validates them with errors that name the cause."""

import re
from collections.abc import Iterator, Mapping, Set
from functools import cache
from types import UnionType
from typing import Any, get_args

import pluggy
from msgspec.structs import fields
from packaging.specifiers import SpecifierSet

from core.api import (
    E4M3,
    ActivationQuant,
    AttentionNeed,
    Backend,
    Between,
    ChatFormat,
    ChatFormatKind,
    Flag,
    GPUProfile,
    GraphSupport,
    InputFormat,
    KVLayout,
    Library,
    MoEBackend,
    MultipleOf,
    Need,
    Offer,
    OneOf,
    Packing,
    QuantBackend,
    RecurrentBackend,
    Tool,
    TransferBackend,
    WeightFormat,
    dtype_bytes,
)
from core.api.hooks import PROJECT, Hooks
from core.api.models import DraftFamily, ModelFamily
from core.api.offers import Accepted, accepted, neutral_values
from core.plan import KINDS
from core.planning.inputs.plugins.released import RELEASED_FLAGS
from core.planning.settings import flag
from core.planning.wording import suggestion

Declaration = Backend | WeightFormat | KVLayout | ModelFamily | DraftFamily | GPUProfile | ChatFormat | TransferBackend
_RETURNS: Mapping[str, tuple[type[Declaration], ...]] = {
    **{each.hook: (each.backend, *each.storage) for each in KINDS.values()},
    "core_chat_formats": (ChatFormat,),
    "core_model_families": (ModelFamily,),
    "core_draft_families": (DraftFamily,),
    "core_gpu_profiles": (GPUProfile,),
    "core_transfer_backends": (TransferBackend,),
}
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
_PLAIN_TRAITS: Mapping[type, tuple[tuple[type, ...], str]] = {
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    bool: ((bool,), "True or False"),
    str: ((str,), "a string"),
}
_NAMED_TRAITS = {
    "device": (r"cpu|sm\d+", "'cpu' or an architecture such as 'sm90'"),
    **dict.fromkeys(["dtype", "state_dtype"], ("float32|float16|bfloat16", "'float32', 'float16' or 'bfloat16'")),
    "kv_dtype": (f"float32|float16|bfloat16|{E4M3}", f"'float32', 'float16', 'bfloat16' or {E4M3!r}"),
    "algorithm": ("[^a-z]+", "a name in capitals"),
    "draft_kind": (r"[a-z][a-z\d_]*", "a name in lower case"),
}
# Core's later flags yield to a plugin's. The first release did not reserve the two spellings of --cuda-graph-bs.
_RESERVED_FLAGS = (RELEASED_FLAGS[0].effective | {"--help"}) - {"--cuda-graph-bs", "--cuda-graph-bs-decode"}
_IMPORT_PATH = re.compile(r"[\w.]+(:[\w.]+)?")


def declarations_of(plugin: object) -> Iterator[Declaration]:
    """Call a plugin's hooks and yield their declarations.

    Only the class is checked: `check_declaration` does the rest.
    """
    # Each plugin gets its own manager, because one plugin's exception would abort a shared call for all of them.
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    marked = [each.name for each in manager.get_hookcallers(plugin) or ()]
    if unknown := next((name for name in marked if name not in _RETURNS), None):
        raise ValueError(f"it has the unknown hook {unknown}{suggestion(unknown, _RETURNS)}")
    if unmarked := next((name for name in _RETURNS if name not in marked and hasattr(plugin, name)), None):
        raise ValueError(f"its {unmarked} is not marked with core.api.hookimpl")
    if not marked:
        raise ValueError("it has no function marked with core.api.hookimpl")
    for hook in marked:
        expected = " or ".join(each.__name__ for each in _RETURNS[hook])
        for result in getattr(manager.hook, hook)() or [None]:  # pluggy drops a result of None.
            if not isinstance(result, list | tuple | Iterator):
                raise TypeError(f"{hook} returned {type(result).__name__}, not a list of {expected}")
            for declaration in result:
                if not isinstance(declaration, _RETURNS[hook]):
                    raise TypeError(f"{hook} returned {type(declaration).__name__} in its list, not {expected}")
                yield declaration


def check_declaration(declaration: Declaration) -> None:
    """Raise an error that names the cause if the declaration is malformed."""
    _check_names(declaration)
    if isinstance(declaration, ChatFormat):
        _validate_chat_format(declaration)
    _check_fields(declaration, declaration.name)
    if isinstance(declaration, Backend):
        _validate(declaration)
    elif isinstance(declaration, KVLayout):
        _validate_layout(declaration)
    elif isinstance(declaration, ModelFamily | DraftFamily):
        _validate_family(declaration)
    elif isinstance(declaration, GPUProfile):
        _validate_profile(declaration)
    elif isinstance(declaration, TransferBackend):
        _validate_transfer(declaration)


def requirements_of(backend: Backend) -> list[Library | Tool]:
    """List every library and tool that a backend mentions, in its requirements, its offers or its known defects."""
    by_offers = [each for offer in backend.offers for each in offer.requires]
    return [*backend.requires, *by_offers, *backend.auto_requires, *(defect.library for defect in backend.defects)]


def libraries_of(backend: Backend, offer: Offer) -> tuple[str, ...]:
    """Return the names of the libraries that a backend requires to run one of its offers."""
    return tuple(each.name for each in (*backend.requires, *offer.requires) if isinstance(each, Library))


def names_of(named: Backend | Flag | ChatFormat) -> tuple[str, ...]:
    """Return the name of a backend, flag or chat format, followed by its aliases."""
    return named.name, *named.aliases


def flag_objection(declared: Flag, value: object) -> str | None:
    """Say why a plugin's flag does not accept a value, or return None if it does."""
    if declared.choices and value not in declared.choices:
        return f"it takes {', '.join(declared.choices)}"
    if not isinstance(value, str):
        return "it takes text"
    try:
        if declared.check:
            declared.check(value)
    except Exception as error:  # A plugin's check may fail in any way on text that it did not foresee.
        return str(error) or type(error).__name__
    return None


def _check_names(declaration: Declaration) -> None:
    name = declaration.name
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name) or name == "auto":
        raise ValueError(f"{name!r} cannot be a name on a command line")
    if not isinstance(declaration, Backend | WeightFormat | KVLayout | ChatFormat | TransferBackend):
        return
    path = declaration.dequantize if isinstance(declaration, WeightFormat) else declaration.factory
    if not isinstance(path, str) or not _IMPORT_PATH.fullmatch(path):
        raise TypeError(f"{name} names its code as {path!r}, not as a string 'module:attribute'")


def _validate_chat_format(declared: ChatFormat) -> None:
    if declared.kind not in get_args(ChatFormatKind):
        raise ValueError(f"the kind of {declared.name} is {declared.kind!r}, not 'tool_call' or 'reasoning'")
    if reserved := {"auto", "none"}.intersection(names_of(declared)):
        raise ValueError(f"a chat format cannot be called {min(reserved)}")


def _validate_transfer(declared: TransferBackend) -> None:
    for each in declared.requires:
        if not isinstance(each, Library | Tool):
            raise TypeError(f"{declared.name} requires {each!r}, which is neither a Library nor a Tool")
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


def _check_trait(trait: str, offered: Accepted, kind: Any, owner: str) -> None:
    """Reject a trait value that no need can have: it would match nothing, and `core verify` could not test it."""
    match offered:
        case OneOf(values):
            for value in sorted(values, key=repr):
                if wanted := _expected_instead(trait, value, kind):
                    raise ValueError(f"{trait} of {owner} has {value!r}, not {wanted}")
        case MultipleOf(step, up_to):
            if kind is not int or not _is_range(1, step, int) or not _is_range(step, up_to or step, int):
                raise ValueError(f"{trait} of {owner} cannot be {offered!r}")
        case Between(low, high):
            if kind not in (int, float) or not _is_range(low, high, int | float):
                raise ValueError(f"{trait} of {owner} cannot be {offered!r}")


def _is_range(low: Any, high: Any, kind: type | UnionType) -> bool:
    return all(isinstance(each, kind) for each in (low, high)) and bool(low <= high)


def _expected_instead(trait: str, value: object, kind: Any) -> str | None:
    """Describe what a trait's value should have been, or return None if the value is valid."""
    if trait in _NAMED_TRAITS:
        pattern, wanted = _NAMED_TRAITS[trait]
        return None if isinstance(value, str) and re.fullmatch(pattern, value) else wanted
    if names := get_args(kind):
        return None if value in names else f"one of {', '.join(names)}"
    if trait == "page_size":  # The planner takes page sizes from offers, and divides by them.
        return None if type(value) is int and value > 0 else "an integer above 0"
    types, wanted = _PLAIN_TRAITS[kind]
    return None if type(value) in types else wanted


@cache
def _trait_types(need: type[Need]) -> Mapping[str, Any]:
    return {each.name: each.type for each in fields(need)}


def _validate_family(family: ModelFamily | DraftFamily) -> None:
    is_fallback = isinstance(family, ModelFamily) and callable(family.fallback)
    if not (family.architectures or is_fallback) or not all(isinstance(each, str) for each in family.architectures):
        raise ValueError(f"the architectures of {family.name} are {family.architectures!r}, not one or more names")
    if not callable(family.describe):
        raise TypeError(f"describe of {family.name} is {family.describe!r}, not a function")
    if isinstance(family, ModelFamily):
        for name, config in family.tiny_configs.items():
            if not (isinstance(config, Mapping) and "model_type" in config):
                raise ValueError(f"the tiny config {name!r} of {family.name} is not a dict with a model_type")
    elif not family.kinds or any(kind == "none" or _expected_instead("draft_kind", kind, str) for kind in family.kinds):
        raise ValueError(f"the kinds of {family.name} must be one or more names in lower case, other than 'none'")


def _validate_profile(profile: GPUProfile) -> None:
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


def _validate_layout(layout: KVLayout) -> None:
    _check_offer_list(layout)
    known = neutral_values(AttentionNeed, of_layout=True)
    for trait, offered in (each for offer in layout.offers for each in offer.traits.items()):
        if trait not in known:
            raise ValueError(f"the layout {layout.name} offers {trait}, but its traits are {', '.join(sorted(known))}")
        _check_trait(trait, offered, _trait_types(AttentionNeed)[trait], layout.name)


def _validate(backend: Backend) -> None:
    neutral = neutral_values(backend.NEED)
    if not backend.offers:
        raise ValueError(f"{backend.name} has no offers")
    _check_offer_list(backend)
    for offer in backend.offers:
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
    for traits in [offer.traits for offer in backend.offers] + [defect.traits for defect in backend.defects]:
        if misplaced := backend.NEED.LAYOUT_TRAITS & traits.keys():
            raise ValueError(f"{backend.name} names {min(misplaced)}, which belongs in the offers of a KVLayout")
        if unknown := next((trait for trait in traits if trait not in neutral), None):
            raise ValueError(f"{backend.name} names the unknown trait {unknown}{suggestion(unknown, neutral)}")
        for trait, spec in traits.items():
            _check_trait(trait, accepted(spec), _trait_types(backend.NEED)[trait], backend.name)
    for requirement in requirements_of(backend):
        if not isinstance(requirement, Library | Tool):
            raise TypeError(f"{backend.name} requires {requirement!r}, which is neither a Library nor a Tool")
        if isinstance(requirement, Library):
            SpecifierSet(requirement.versions)
    for each in backend.flags:
        _check_fields(each, flag(each.name))
        if taken := set(map(flag, names_of(each))) & _RESERVED_FLAGS:
            raise ValueError(f"the flag {min(taken)} of {backend.name} is one of core's own")
        if each.choices and each.default not in each.choices:
            raise ValueError(f"the default of {flag(each.name)} is none of its choices")
        if objection := flag_objection(each, each.default):
            raise ValueError(f"the default of {flag(each.name)} is invalid: {objection}")


def _check_padding(backend: Backend, offer: Offer) -> None:
    if offer.packing or not isinstance(backend, QuantBackend | MoEBackend):
        raise ValueError(f"an offer of {backend.name} has padding, which is for linear and MoE kernels that repack")
    pairs, count = offer.padding, 2 if isinstance(backend, MoEBackend) else 1
    is_shaped = isinstance(pairs, tuple) and [isinstance(it, tuple) and len(it) for it in pairs] == [2] * count
    if not (is_shaped and all(type(size) is int and size > 0 for pair in pairs for size in pair)):
        raise ValueError(f"an offer of {backend.name} has the padding {pairs!r}, not one like {((64, 64),) * count}")
