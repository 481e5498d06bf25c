"""Groups a reply's events into blocks of reasoning, text and tool calls, each of which opens, grows and closes.

A block is an output item of `/v1/responses`, and a content block of `/v1/messages`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from core.api.chat import CallDelta, CallEnd, CallStart, Event, Reasoning, Text

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    """The block's position in the reply."""
    name: str = ""
    """The function that a call names."""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = True
    """False if the reply was cut off inside the block, or if the block is a malformed call."""

    @property
    def text(self) -> str:
        """The reasoning, the text, or the call's arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    """One step in the life of a block. Only `grow` has a `piece`."""

    step: Literal["open", "grow", "close"]
    block: Block
    piece: str = ""


class Blocks:
    """Turns the events of one reply into changes to its blocks. At most one block is open at a time."""

    def __init__(self, streams_call: Callable[[str], bool]) -> None:
        """`streams_call` tells by a function's name whether a call opens before it is known to be complete.

        Any other call is held back, and if it breaks off, the reply has only its text.
        """
        self._streams_call = streams_call
        self._count = 0
        self._open: Block | None = None
        self._held: Block | None = None

    def feed(self, events: list[Event], finish_reason: str | None) -> Iterator[Change]:
        for event in events:
            match event:
                case Reasoning(text) | Text(text):
                    kind: Kind = "text" if isinstance(event, Text) else "reasoning"
                    if not (self._open and self._open.kind == kind):
                        yield from self._begin(kind)
                    yield self._grow(text)
                case CallStart(name) if self._streams_call(name):
                    yield from self._begin("call", name)
                case CallStart(name):
                    self._held = Block("call", self._count, name)
                case CallDelta(piece) if self._held:
                    self._held.pieces.append(piece)
                case CallDelta(piece):
                    yield self._grow(piece)
                case CallEnd(complete):
                    yield from self._end_call(complete)
        if finish_reason:
            yield from self._close(is_complete=finish_reason == "stop")

    def _end_call(self, is_complete: bool) -> Iterator[Change]:
        held, self._held = self._held, None
        if held and not is_complete:
            return
        if held:
            yield from self._begin("call", held.name)
            yield self._grow(held.text)
        yield from self._close(is_complete)

    def _begin(self, kind: Kind, name: str = "") -> Iterator[Change]:
        yield from self._close(is_complete=True)
        self._open = Block(kind, self._count, name)
        self._count += 1
        yield Change("open", self._open)

    def _grow(self, piece: str) -> Change:
        assert self._open is not None
        self._open.pieces.append(piece)
        return Change("grow", self._open, piece)

    def _close(self, is_complete: bool) -> Iterator[Change]:
        if block := self._open:
            block.is_complete, self._open = is_complete, None
            yield Change("close", block)
