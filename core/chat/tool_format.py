"""What there is to know about one way of writing tool calls: how to write it, read it and enforce it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from core.chat.conversation import Call, Function
from core.grammar.lark import Rules, either, literal

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class MalformedError(ValueError):
    """The text is not a call, or not yet a whole one."""


class ToolFormat(ABC):
    """A block is `opening`, calls with `separator` between them, `padding` and `closing`."""

    opening: str
    closing: str
    """Empty if a block lasts to the end of the reply."""
    separator = ""
    padding = ""
    inner_markers: tuple[str, ...] = ()
    bare = False
    """A reply that begins with a brace may be a block without its opening."""
    parallel = True

    @abstractmethod
    def write_call(self, call: Call) -> str: ...

    @abstractmethod
    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        """Also returns where the call ends. Raises `MalformedError`."""

    @abstractmethod
    def call_rule(self, function: Function, rules: Rules) -> str:
        """Lark for one call of this function."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.inner_markers

    def write(self, calls: Sequence[Call]) -> str:
        block = self.separator.join(map(self.write_call, calls)) + self.padding + self.closing
        return block if self.bare else self.opening + block

    def read(self, text: str, start: int, final: bool) -> tuple[list[Call], int]:
        """A block's calls, from just after its opening, and where it ends. The reply's end closes it too."""
        calls = []
        while True:
            call, start = self.read_call(text, skip_space(text, start))
            calls.append(call)
            start = skip_space(text, start)
            if self.closing and text.startswith(self.closing, start):
                return calls, start + len(self.closing)
            if final and start == len(text):
                return calls, start

    def rule(self, functions: Sequence[Function], several: bool, rules: Rules) -> str:
        """Lark for a block, from just after its opening."""
        call = rules.define(either(*(self.call_rule(function, rules) for function in functions)))
        more = f"({literal(self.separator)} {call})*" if several and self.parallel else ""
        return f"{call} {more} {literal(self.padding + self.closing)}"


def skip_space(text: str, start: int) -> int:
    return expect(_SPACE, text, start).end()


def expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    raise MalformedError


def read_object(text: str, start: int) -> tuple[str, int]:
    """The text of the JSON object that begins here, and where it ends."""
    try:
        end = _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError) as error:
        raise MalformedError from error
    decode(text[start:end], dict[str, Any])
    return text[start:end], end


def decode(text: str | msgspec.Raw, kind: Any) -> Any:
    """Stricter than Python's own decoder, which takes NaN and halves of surrogate pairs."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise MalformedError from error
