"""`ToolFormat`, the base class of tool-call formats, and parsing helpers for its subclasses.

The formats are defined in `json_formats` and `dsml`, and registered in `dialect.TOOL_FORMATS`.
"""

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
    """The text is not a tool call, or is not yet a complete one."""


class ToolFormat(ABC):
    """One model family's syntax for tool calls: how to write them, parse them and enforce them with a grammar.

    A block of calls consists of `opening`, the calls joined by `separator`, then `padding` and `closing`.
    """

    opening: str
    closing: str
    """The marker that ends a block, or empty if a block runs to the end of the reply."""
    separator = ""
    padding = ""
    inner_markers: tuple[str, ...] = ()
    """Other markers within a block. Any that are special tokens are kept in the text for the parser."""
    bare = False
    """Whether `opening` is optional, so that a reply that begins with `{` may be a block."""
    parallel = True
    """Whether the model may be asked for several calls in one turn."""

    @abstractmethod
    def write_call(self, call: Call) -> str:
        """Return the text of one call, as the model would write it."""

    @abstractmethod
    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        """Parse one call at `start`, and return it with the index where it ends. Raises `MalformedError`."""

    @abstractmethod
    def call_rule(self, function: Function, rules: Rules) -> str:
        """Return the Lark rule for one call to this function."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.inner_markers

    def write(self, calls: Sequence[Call]) -> str:
        """Return the text of a block that holds these calls."""
        block = self.separator.join(map(self.write_call, calls)) + self.padding + self.closing
        return block if self.bare else self.opening + block

    def read(self, text: str, start: int, final: bool) -> tuple[list[Call], int]:
        """Parse a block from `start`, just after its opening marker. Return its calls and the index where it ends.

        If `final` is set, the end of the text also closes the block.
        """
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
        """Return the Lark rule for a block of calls to these functions, without its opening marker."""
        call = rules.define(either(*(self.call_rule(function, rules) for function in functions)))
        more = f"({literal(self.separator)} {call})*" if several and self.parallel else ""
        return f"{call} {more} {literal(self.padding + self.closing)}"


def skip_space(text: str, start: int) -> int:
    return expect(_SPACE, text, start).end()


def expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    """Match `pattern` at `start`, or raise `MalformedError`."""
    if match := pattern.match(text, start):
        return match
    raise MalformedError


def read_object(text: str, start: int) -> tuple[str, int]:
    """Return the text of the JSON object at `start`, and the index where it ends. Raises `MalformedError`."""
    try:
        end = _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError) as error:
        raise MalformedError from error
    decode(text[start:end], dict[str, Any])
    return text[start:end], end


def decode(text: str | msgspec.Raw, kind: Any) -> Any:
    """Decode JSON as `kind`, or raise `MalformedError`. Unlike `json.loads`, it rejects NaN and lone surrogates."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise MalformedError from error
