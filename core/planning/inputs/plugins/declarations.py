"""Collects one plugin's declarations from its hooks, and answers small questions about them."""

from collections.abc import Iterator, Mapping

import pluggy

from core.api import (
    Backend,
    ChatFormat,
    Flag,
    GPUProfile,
    KVLayout,
    Library,
    Offer,
    Tool,
    TransferBackend,
    WeightFormat,
)
from core.api.hooks import PROJECT, Hooks
from core.api.models import DraftFamily, ModelFamily
from core.plan import KINDS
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
