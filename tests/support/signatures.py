"""Checks calls against a library's real signatures and annotations, where the library itself cannot run."""

import inspect
import types
import typing


def assert_call_fits(function, *args, **kwargs):
    """Binding alone would accept None for a number, so every value is held against its annotation too."""
    function = inspect.unwrap(function)
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    for name, hint in typing.get_type_hints(function).items():
        if name in arguments:
            assert _is_instance(arguments[name], hint), f"{function.__name__}({name}) must be {hint}"


def _is_instance(value, hint):
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_is_instance(value, member) for member in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    return hint is typing.Any or isinstance(value, origin or hint)
