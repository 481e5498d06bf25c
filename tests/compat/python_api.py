"""Describes the public modules as a program finds them at run time.

Where a name is defined, what its class calls itself and how it is annotated are no part of the description.
"""

import dis
import inspect
import pkgutil
from collections.abc import Set
from importlib import import_module
from typing import Literal, get_args, get_origin

from tests.compat.compare import ABSTRACT, AT_LEAST, SIGNATURE
from tests.compat.signatures import literal, parameters

_PROTOCOLS = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__")


def public_names():
    """By module. It is asked only when a snapshot is taken."""
    names = {module: list(import_module(module).__all__) for module in ("core", "core.api", "core.testing")}
    for found in pkgutil.iter_modules(import_module("core.api.kernels").__path__, "core.api.kernels."):
        members = vars(import_module(found.name)).items()
        names[found.name] = [
            name for name, each in members if not name.startswith("_") and _bare(each, "__module__") == found.name
        ]
    return names


def describe_modules(names, released=None):
    """`names` lists the members of each module. One that no longer exists is left out."""
    found = {}
    for module, members in names.items():
        try:
            imported = import_module(module)
        except ModuleNotFoundError:
            continue
        found[module] = {name: getattr(imported, name) for name in members if hasattr(imported, name)}
    classes = {f"{m}.{name}": each for m in found for name, each in found[m].items() if inspect.isclass(each)}
    return {
        module: {
            name: describe(each, (released or {}).get(module, {}).get(name), classes, name)
            for name, each in members.items()
        }
        for module, members in found.items()
    }


def describe(value, released, classes, name=""):
    """`released` is its description in the snapshot, if there is one, and `classes` are the public ones by path."""
    released = released or {}
    if get_origin(value) is Literal:
        # As one string, so that even an added value fails: plugins offer `get_args(Routing)` and the like.
        return {"frozen values": " ".join(sorted(get_args(value)))}
    if inspect.isclass(value):
        return _describe_class(value, released, classes)
    if inspect.isroutine(function := getattr(value, "fn", value)):  # Triton keeps a kernel's function in `fn`.
        return {SIGNATURE: parameters(function, released.get(SIGNATURE))}
    if name == "API_VERSION":
        return {AT_LEAST: value}
    return {"members": sorted(value)} if isinstance(value, Set) else {"value": literal(value)}


def _bare(value, attribute):
    return getattr(getattr(value, "fn", value), attribute, None)


def _describe_class(cls, released, classes):
    own = [each for each in cls.__mro__ if each.__module__.partition(".")[0] not in ("builtins", "msgspec", "typing")]
    attributes = {name for each in own for name in (*vars(each), *inspect.get_annotations(each), *_set_by_init(each))}
    described = {}
    for name in sorted(name for name in attributes if not name.startswith("_") or name in _PROTOCOLS):
        is_method = inspect.isroutine(member := getattr(cls, name, None)) and callable(member)
        described[f".{name}"] = describe(member, released.get(f".{name}"), classes) if is_method else "attribute"
    errors = [each.__name__ for each in cls.__mro__ if each.__module__ == "builtins" and issubclass(each, Exception)]
    described["is a"] = sorted([*errors, *(path for path, each in classes.items() if each in cls.__mro__[1:])])
    described["type parameters"] = len(getattr(cls, "__parameters__", ()))
    described[ABSTRACT] = sorted(getattr(cls, "__abstractmethods__", ()))
    is_inherited_from_c = issubclass(cls, Exception) and not inspect.isfunction(cls.__init__)
    if not (is_inherited_from_c or getattr(cls, "_is_protocol", False)):
        described[SIGNATURE] = parameters(cls, released.get(SIGNATURE))
    return described


def _set_by_init(cls):
    """The attributes that an instance gets from this class's constructor, which the class itself does not show."""
    if not inspect.isfunction(init := inspect.unwrap(vars(cls).get("__init__"))):
        return []
    return [each.argval for each in dis.get_instructions(init) if each.opname == "STORE_ATTR"]
