"""The paths that lead through values: the attributes under `engine.plan`, or the keys of a JSON reply."""

import inspect
from collections.abc import Mapping, Set

from tests.compat.compare import SIGNATURE
from tests.compat.signatures import parameters

_ENUMERATED = {"collectives", "cut", "draft_kind", "finish_reason", "kind", "object", "phase", "role", "routing"}
"""Programs compare these with literal strings, so their values are kept, and not only their types."""


def of_objects(values, released=None, name=""):
    """Merges the paths through all of `values`. With `released`, only its attributes are looked up."""
    outline, below = {}, {}
    for value in values:
        if isinstance(value, Mapping):
            below.setdefault("{}", []).extend(value.values() if name != "config" else ())
        elif isinstance(value, list | tuple | Set) and not hasattr(value, "_fields"):
            below.setdefault("[]", []).extend(value)
        elif inspect.isroutine(value):
            outline[SIGNATURE] = parameters(value, (released or {}).get(SIGNATURE))
        elif value is None or isinstance(value, int | float | str):
            _add_scalar(outline, value, name)
        else:
            for key in released or [f".{each}" for each in dir(value) if not each.startswith("_")]:
                if key.startswith(".") and hasattr(value, key[1:]):
                    below.setdefault(key, []).append(getattr(value, key[1:]))
    return outline | {key: of_objects(each, (released or {}).get(key), key[1:]) for key, each in below.items()}


def of_json(values, opaque=(), name=""):
    """Merges the paths through all of `values`. What lies under an `opaque` key differs from run to run."""
    outline, below = {}, {}
    for value in values if name not in opaque else ():
        if isinstance(value, dict):
            for key, each in value.items():
                below.setdefault(f".{key}", []).append(each)
        elif isinstance(value, list):
            below.setdefault("[]", []).extend(value)
        else:
            _add_scalar(outline, value, name)
    return outline | {key: of_json(each, opaque, key[1:]) for key, each in below.items()}


def _add_scalar(outline, value, name):
    if value is not None:
        sort = "bool" if isinstance(value, bool) else "text" if isinstance(value, str) else "number"
        outline["holds"] = sorted({*outline.get("holds", ()), value if name in _ENUMERATED else sort})
