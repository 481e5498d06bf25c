"""Keeps the former names of renamed fields and keywords working, for programs written against an earlier release."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


def former_keywords(**renamed: str) -> Callable[[_Function], _Function]:
    """Makes a function also accept each former keyword, given as `former="current"`.

    If a call gives both, the former wins, because `dataclasses.replace` adds the current one by itself.
    """

    def decorate(function: _Function) -> _Function:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            for former in renamed.keys() & keywords.keys():
                keywords[renamed[former]] = keywords.pop(former)
            return function(*arguments, **keywords)

        return cast(_Function, call)

    return decorate


def former_fields(**renamed: str) -> Callable[[_Class], _Class]:
    """Gives a dataclass a property and a constructor keyword for each former field, given as `former="current"`."""

    def decorate(cls: Any) -> Any:
        cls.__init__ = former_keywords(**renamed)(cls.__init__)
        for former, current in renamed.items():
            setattr(cls, former, _alias(current))
        return cls

    return decorate


def _alias(name: str) -> property:
    return property(
        lambda self: getattr(self, name),
        lambda self, value: setattr(self, name, value),
        doc=f"The former name of `{name}`.",
    )
