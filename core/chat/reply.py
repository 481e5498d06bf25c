"""Parses a streamed reply into ordered events. What they add up to does not depend on how the reply is chunked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from core.api.chat import (
    Call,
    CallDelta,
    CallEnd,
    CallStart,
    Event,
    MalformedError,
    Reader,
    Reading,
    Reasoning,
    ReasoningFormat,
    Schemas,
    Text,
    ToolCallFormat,
    from_json,
)
from core.chat.reasoning import Thinking


class ReplyParser:
    """The incremental reasoning and tool-call parser for one reply."""

    def __init__(
        self, thinking: Thinking, tags: ReasoningFormat, tool_format: ToolCallFormat | None, schemas: Schemas
    ) -> None:
        """`schemas` has the functions that may be called. If it is empty, no tool calls are parsed."""
        self._tags = tags
        self._format = tool_format if schemas else None
        self._schemas = schemas
        self._reader = Reader()
        self._steps = self._reply(thinking)
        self._blanks = ""
        """Trailing whitespace, which is held back because it is dropped before a closing tag or around tool calls."""

    def feed(self, piece: str, final: bool) -> list[Event]:
        """Add a piece of the reply, and return the events that are now certain. Set `final` on the last piece."""
        self._reader.text += piece
        self._reader.finished = final
        events = []
        while event := next(self._steps, None):
            events.append(event)
        return events

    def _reply(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        if self._tags.in_content:
            if thinking is Thinking.BEGUN and not (yield from self._starts_with(self._tags.opening)):
                yield Text(self._tags.opening)
        elif thinking is not Thinking.OFF:
            if opened := (yield from self._starts_with(self._tags.opening)):
                yield from reader.expect(self._tags.opening)
            if opened or thinking is Thinking.BEGUN:
                yield from self._reasoning()
            elif self._tags.closes_unopened and (yield from self._starts_with(self._tags.closing)):
                yield from reader.expect(self._tags.closing)
                yield from reader.take(r"\n")
        yield from self._answer()

    def _starts_with(self, text: str) -> Reading[bool]:
        """Return whether `text` comes next, after any whitespace. Nothing is consumed."""
        start = self._reader.position
        yield from self._reader.skip_space()
        found = yield from self._reader.peek(text)
        self._reader.position = start
        return found

    def _reasoning(self) -> Reading[None]:
        """Parse up to the closing tag, or up to the tool calls that end a reply whose reasoning was never closed."""
        reader, closing, emit = self._reader, self._tags.closing, partial(self._trimmed, Reasoning, "\n")
        markers = [closing, self._format.opening] if self._format else [closing]
        yield from reader.take(r"\n")
        while (marker := (yield from reader.stream(markers, emit))) not in ("", closing):
            if (yield from self._only_calls_remain(marker)):
                break
            reader.position += len(marker)
            yield from filter(None, [emit(marker)])
        if not marker and self._blanks:
            yield Reasoning(self._blanks)
        self._blanks = ""
        if (yield from reader.accept(closing)):
            yield from reader.take(r"\n")

    def _only_calls_remain(self, opening: str) -> Reading[bool]:
        """Return whether the rest of the reply is valid tool calls. Nothing is consumed.

        A model may draft a call while it reasons, and then go on. Such a draft must not be run.
        """
        reader, start, valid = self._reader, self._reader.position, True
        while valid and (yield from reader.accept(opening)):
            block = self._block(reader.position)
            yield from (event for event in block.events() if event is None)
            valid = block.is_valid
            yield from reader.skip_space()
        remain = valid and (yield from reader.at_end())
        reader.position = start
        return remain

    def _answer(self) -> Reading[None]:
        reader, emit = self._reader, partial(self._trimmed, Text, None)
        if self._format is None:
            yield from reader.stream([], partial(self._trimmed, Text, ""))
            return
        opening, has_called = self._format.opening, False
        bare = self._format.bare and (yield from self._starts_with("{"))
        while (yield from reader.stream(["{" if bare else opening], emit)):
            block = self._block(start := reader.position)
            reader.position += 0 if bare else len(opening)
            yield from block.events()
            has_called |= block.parsed_to != start
            if not block.is_valid:
                # Search the rest again, because a valid block may start inside the malformed one.
                reader.position = block.parsed_to
                if block.parsed_to == start and not bare:
                    reader.position += len(opening)
                    yield from filter(None, [emit(opening)])
            bare = False
        if self._blanks and not has_called:
            yield Text(self._blanks)

    def _block(self, start: int) -> "_Block":
        assert self._format is not None
        return _Block(self._format.read(self._reader, self._schemas), self._reader, self._schemas, start)

    def _trimmed(self, kind: Callable[[str], Event], blanks: str | None, piece: str) -> Event | None:
        """Make an event of text that was just consumed, except for its trailing `blanks`, which are held back."""
        reader, text = self._reader, self._blanks + piece
        reader.text, reader.position = reader.text[reader.position :], 0  # Or each chunk would copy the whole reply.
        certain = text.rstrip(blanks)
        self._blanks = text[len(certain) :]
        return kind(certain) if certain else None


class _Block:
    """Checks the events that a format yields for one block of tool calls, and decides when each may be sent.

    A call starts with its first arguments. Its closing brace is held back until the block ends or the next call starts,
    so the arguments of a call that breaks off are never valid JSON, and no client can run it by mistake.
    """

    def __init__(self, steps: Reading[None], reader: Reader, schemas: Schemas, start: int) -> None:
        self._steps, self._reader, self._schemas = steps, reader, schemas
        self.is_valid = False
        self.parsed_to = start
        """The index in the reader's text where the last complete call ends, or else where the block starts."""
        self._name: str | None = None
        self._sent: list[str] = []
        self._held = ""
        self._call_end: int | None = None

    def events(self) -> Reading[None]:
        try:
            for event in self._steps:
                if isinstance(event, CallStart):
                    yield from self._finish()
                    if event.name not in self._schemas:
                        raise MalformedError(f"there is no function {event.name!r}")
                    self._name = event.name
                elif isinstance(event, CallDelta):
                    yield from self._send(self._held + event.arguments, hold="} \t\r\n")
                elif isinstance(event, CallEnd):
                    self._call_end = self._reader.position
                else:
                    yield None
            self.is_valid = self._name is not None
            yield from self._finish()
        except (MalformedError, RecursionError):
            self.is_valid = False
            if self._sent:
                yield CallEnd(complete=False)

    def _send(self, arguments: str, hold: str) -> Reading[None]:
        if self._name is None or not (self._sent or arguments.lstrip()[:1] in ("", "{")):
            raise MalformedError("a call needs a name, and an object as its arguments")
        certain = arguments.rstrip(hold)
        self._held = arguments[len(certain) :]
        if certain:
            if not self._sent:
                yield CallStart(self._name)
            self._sent.append(certain)
            yield CallDelta(certain)

    def _finish(self) -> Reading[None]:
        if self._name is not None:
            from_json("".join(self._sent) + self._held, dict)
            yield from self._send(self._held, hold="")
            yield CallEnd()
            self.parsed_to = self._call_end or self._reader.position
            self._name, self._sent, self._call_end = None, [], None


@dataclass(slots=True)
class Parsed:
    """A whole reply: its reasoning, its content and its complete tool calls."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Parsed":
        """Add up the events of a whole reply."""
        parsed, name, arguments = cls(), "", ""
        for event in events:
            match event:
                case Reasoning(text):
                    parsed.reasoning += text
                case Text(text):
                    parsed.content += text
                case CallStart():
                    name, arguments = event.name, ""
                case CallDelta(piece):
                    arguments += piece
                case CallEnd(complete=True):
                    parsed.calls.append(Call(name, arguments))
        return parsed
