"""`Reader`, with which a parser reads a reply that is still being generated as if all of it were there."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import msgspec

from core.api.chat.events import Event

_Result = TypeVar("_Result")
Reading = Generator[Event | None, None, _Result]
"""A parsing step, to be run with `yield from`. It yields events, or None to wait for text, and returns its result."""

_JSON_STRUCTURE = re.compile(r'["{}\[\]]')
_JSON_STRING_STOP = re.compile(r'["\\\n]')


class MalformedError(ValueError):
    """Raised by a parser when the text is not a tool call. Core then returns that text as content."""


class Reader:
    """A cursor in a streamed reply.

    Call the parsing methods with `yield from`. Each waits until enough text has arrived to decide, so a parser gives
    the same result however the reply is split into chunks.
    """

    def __init__(self) -> None:
        self.text = ""
        """The text that has arrived. Core appends to it, and drops what precedes a block of tool calls."""
        self.position = 0
        """The index in `text` of the next character to read."""
        self.finished = False
        """Whether the whole reply has arrived."""

    def at_end(self) -> Reading[bool]:
        """Return whether the reply ends here."""
        while self.position >= len(self.text) and not self.finished:
            yield None
        return self.position >= len(self.text)

    def peek(self, text: str) -> Reading[bool]:
        """Return whether `text` comes next, without consuming it."""
        while (ahead := self.text[self.position : self.position + len(text)]) != text:
            if self.finished or not text.startswith(ahead):
                return False
            yield None
        return True

    def accept(self, text: str) -> Reading[bool]:
        """Consume `text` if it comes next, and return whether it did."""
        if found := (yield from self.peek(text)):
            self.position += len(text)
        return found

    def expect(self, *texts: str) -> Reading[None]:
        """Consume each of `texts` in turn, and any whitespace before each. Raises `MalformedError` if one is absent."""
        for text in texts:
            yield from self.skip_space()
            if not (yield from self.accept(text)):
                raise MalformedError(f"expected {text!r}")

    def take(self, characters: str) -> Reading[str]:
        """Consume and return the longest run, possibly empty, of a regex character class such as `[a-z]`."""
        pattern, taken = re.compile(f"{characters}*"), ""
        while not (yield from self.at_end()):
            run = pattern.match(self.text, self.position)
            assert run is not None
            taken, self.position = taken + run[0], run.end()
            if self.position < len(self.text):
                break
        return taken

    def skip_space(self) -> Reading[None]:
        """Consume any whitespace."""
        yield from self.take(r"\s")

    def name(self) -> Reading[str]:
        """Consume and return a function's name, after any whitespace."""
        yield from self.skip_space()
        return (yield from self.take(r"[\w.:/-]"))

    def stream(self, markers: Sequence[str], emit: Callable[[str], Event | None]) -> Reading[str]:
        """Consume the text before the first of `markers`, and yield `emit(piece)` for each piece as it arrives.

        Return the marker, which is not consumed, or an empty string if the reply ends first.
        """
        while True:
            end, found = self._next_marker(markers)
            piece, self.position = self.text[self.position : end], end
            if piece and (event := emit(piece)):
                yield event
            if found or self.finished:
                return found
            yield None

    def until(self, *markers: str) -> Reading[str]:
        """Return the text before the first of `markers`, and consume both. Raises `MalformedError` if none comes."""
        pieces: list[str] = []
        if not (found := (yield from self.stream(markers, pieces.append))):
            raise MalformedError(f"expected {markers[0]!r}")
        self.position += len(found)
        return "".join(pieces)

    def json(self, emit: Callable[[str], Event] | None = None) -> Reading[str]:
        """Consume a JSON object, array or string, after any whitespace, and return its text. Raises `MalformedError`.

        With `emit`, such as `CallDelta`, also yield `emit(piece)` for each piece as it arrives.
        """
        yield from self.skip_space()
        if not self.text.startswith(("{", "[", '"'), start := self.position):
            raise MalformedError("expected JSON")
        depth, in_string, scanned = 0, False, start
        while self.position == start or depth or in_string:
            while scanned >= len(self.text):
                if self.finished:
                    raise MalformedError("the reply ends inside JSON")
                yield None
            while stop := (_JSON_STRING_STOP if in_string else _JSON_STRUCTURE).search(self.text, scanned):
                if stop[0] == "\n":
                    raise MalformedError("a JSON string has a line break")
                scanned = stop.end() + (stop[0] == "\\")  # An escaped character may not have arrived yet.
                in_string ^= stop[0] == '"'
                depth += (stop[0] in "{[") - (stop[0] in "}]")
                if not (depth or in_string):
                    break
            else:
                scanned = max(scanned, len(self.text))
            piece = self.text[self.position : scanned]
            self.position += len(piece)
            if emit:
                yield emit(piece)
        from_json(whole := self.text[start : self.position])
        return whole

    def _next_marker(self, markers: Sequence[str]) -> tuple[int, str]:
        """Return the first marker's index and the marker, or the index where one may be starting and no marker."""
        text, candidates = self.text, [(len(self.text), "")]
        for marker in markers:
            if (index := text.find(marker, self.position)) >= 0:
                candidates.append((index, marker))
            elif not self.finished:
                starts = range(max(len(text) - len(marker) + 1, self.position), len(text))
                candidates += [(start, "") for start in starts if marker.startswith(text[start:])]
        return min(candidates, key=lambda each: each[0])


def from_json(text: str, kind: Any = Any) -> Any:
    """Decode JSON as `kind`, or raise `MalformedError`. Unlike `json.loads`, it rejects NaN and lone surrogates."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise MalformedError(str(error)) from error


def to_json(value: Any) -> str:
    """Serialize a value to JSON with the spacing that chat templates use."""
    return json.dumps(value, ensure_ascii=False)
