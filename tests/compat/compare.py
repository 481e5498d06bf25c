"""Compares a release's snapshot with today's. Only additions pass."""

import griffe

SIGNATURE, ABSTRACT, AT_LEAST = "()", "abstract methods", "at least"


def breaks(released, today, path=""):
    """Every key and list item of the released snapshot must still be there, and every other value be the same."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key not in today:
                yield f"{path} {key} is gone".strip()
            elif key == SIGNATURE:
                yield from _signature_breaks(value, today[key], path)
            elif key == ABSTRACT:
                yield from (f"{path} has the new abstract method {name}" for name in today[key] if name not in value)
            elif key == AT_LEAST:
                yield from [f"{path} fell from {value} to {today[key]}"] * (today[key] < value)
            else:
                yield from breaks(value, today[key], f"{path} {key}".strip())
    elif isinstance(released, list) and isinstance(today, list):
        yield from (f"{path} has lost {each!r}" for each in released if each not in today)
    elif released != today:
        yield f"{path} was {released!r}, and is {today!r}"


def _signature_breaks(released, today, path):
    for breakage in griffe.find_breaking_changes(_module(released), _module(today)):
        old, new = breakage.old_value, breakage.new_value
        values = f" from {old.default} to {new.default}" if "default" in breakage.kind.value else ""
        yield f"{path}({(old or new).name}): {breakage.kind.value.lower()}{values}"


def _module(parameters):
    """griffe compares modules, so this is one that holds a single function."""
    # griffe would let `**keywords` stand for a keyword that is gone. In `Offer` and `Engine` it has another purpose.
    parameters = [["**", "keyword_only", "()"] if each[1] == "var_keyword" else each for each in parameters]
    listed = [
        griffe.Parameter(name, kind=griffe.ParameterKind[kind], default=default) for name, kind, default in parameters
    ]
    module = griffe.Module("snapshot")
    module.set_member("function", griffe.Function("function", parameters=griffe.Parameters(*listed)))
    return module
