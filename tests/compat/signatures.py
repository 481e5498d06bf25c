"""The parameters of a function or constructor, as a caller finds them at run time: `[name, kind, default]` each."""

import inspect
from collections.abc import Set

_POSITIONAL = ("positional_only", "positional_or_keyword")
_COMPUTED = "<computed>"


def literal(value):
    """The text of plain data. Any other object's would hold a class's name or an address, which are no interface."""
    if isinstance(value, tuple | Set):
        items = list(map(literal, value))
        return f"({', '.join(sorted(items) if isinstance(value, Set) else items)})"
    return repr(value) if value is None or isinstance(value, int | float | str) else _COMPUTED


def parameters(function, released=None):
    """A parameter that was renamed since `released` keeps its old name here, as long as the old keyword is accepted."""
    today = _listed(inspect.signature(function))
    if released is None or today[: len(released)] == released:
        return today
    if inspect.isclass(function) and _is_made_as_released(function, released):
        return released
    # A decorator that translates old keywords hides its own `**keywords` behind the signature of what it wraps.
    outermost = _listed(inspect.signature(function, follow_wrapped=False))
    old_names = [name for name, _, _ in released]
    translates = not inspect.isclass(function) and _takes_any_keyword(outermost) and not _takes_any_keyword(released)
    for index, (name, kind, default) in enumerate(released):
        by_keyword = next((each for each in today if each[:2] == [name, "keyword_only"] and each[2]), None)
        successor = today[index] if index < len(today) else None
        is_renamed = kind in _POSITIONAL and successor and successor[1] == kind and successor[0] not in old_names
        if is_renamed and (by_keyword or translates):
            today = [[name, kind, each[2]] if each is successor else each for each in today if each is not by_keyword]
        elif kind == "keyword_only" and translates and all(each[0] != name for each in today):
            today.append([name, kind, default])
    return today


def _listed(signature):
    def default(each):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            return "()"
        return None if each.default is each.empty else literal(each.default)

    return [[each.name, each.kind.name.lower(), default(each)] for each in signature.parameters.values()]


def _takes_any_keyword(listed):
    return any(kind == "var_keyword" for _, kind, _ in listed)


def _is_made_as_released(record, released):
    """Whether a record, really constructed in each released way, holds every value under its released name."""
    values = {name: object() for name, _, _ in released}
    positional = [name for name, kind, _ in released if kind in _POSITIONAL]
    defaults = {name: default for name, _, default in released if default is not None}
    try:
        by_keyword = record(**values)
        by_position = record(*map(values.get, positional), **{k: v for k, v in values.items() if k not in positional})
        bare = record(**{name: value for name, value in values.items() if name not in defaults})
        holds = all(getattr(made, name) is values[name] for made in (by_keyword, by_position) for name in values)
        return holds and all(literal(getattr(bare, name)) == default for name, default in defaults.items())
    except Exception:  # Also from a record that validates its values. Its signature then decides.
        return False
