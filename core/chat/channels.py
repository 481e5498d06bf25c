"""Parses a reply that is a series of messages, each with a header, into the same events as any other reply."""

from collections.abc import Callable
from functools import partial

from core.api.chat import ChannelFormat, Event, Reading, Reasoning, Text
from core.chat.reasoning import Thinking
from core.chat.reply import ReplyParser


class ChannelParser(ReplyParser):
    """The incremental parser for one reply in a `ChannelFormat`."""

    _tags: ChannelFormat

    def _reply(self, thinking: Thinking) -> Reading[None]:
        reader, tags = self._reader, self._tags
        self._written: set[Callable[[str], Event]] = set()
        """The kinds of event that earlier messages have had."""
        if thinking is Thinking.BEGUN:
            yield from self._body(Reasoning)
        while not (yield from reader.at_end()):
            yield from reader.accept(tags.next_message)
            if not (yield from self._has_header()):
                if reader.finished and tags.next_message.startswith(reader.text[reader.position :]):
                    return
                yield from self._body(Text)
                continue
            start = reader.position
            if not (yield from reader.stream([tags.body], _ignore)):
                return  # The reply was cut off in a header.
            kind = tags.kind(reader.text[start : reader.position])
            if kind == "call":
                reader.position = start
                yield from self._call()
            else:
                reader.position += len(tags.body)
                yield from self._body(Reasoning if kind == "reasoning" else Text)

    def _has_header(self) -> Reading[bool]:
        for start in self._tags.header_starts:
            if (yield from self._reader.peek(start)):
                return True
        return False

    def _call(self) -> Reading[None]:
        """Parse a call's message from its header on. What is not a valid call to a known function becomes text."""
        reader, start = self._reader, self._reader.position
        opening = self._format.opening if self._format else None
        if opening and (yield from reader.stream([opening, *self._tags.ends], _ignore)) == opening:
            block = self._block(start)
            reader.position += len(opening)
            yield from block.events()
            start = reader.position if block.is_valid else block.parsed_to
        reader.position = start
        yield from self._body(Text)

    def _body(self, kind: Callable[[str], Event]) -> Reading[None]:
        """Parse the rest of a message, and its end. A line break parts it from an earlier message of its kind."""
        reader, tags, trimmed = self._reader, self._tags, partial(self._trimmed, kind, "\n")
        self._blanks = "\n" * (kind in self._written)

        def emit(piece: str) -> Event | None:
            if event := trimmed(piece):
                self._written.add(kind)
            return event

        yield from reader.take(r"\n")
        end = yield from reader.stream([*tags.ends, tags.next_message], emit)
        reader.position += len(end) if end in tags.ends else 0


def _ignore(piece: str) -> None:
    """Make no event of a piece of text."""
