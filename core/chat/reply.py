"""Parses a streamed reply into reasoning, content and tool calls. The result does not depend on how it is chunked."""

from collections.abc import Collection
from dataclasses import dataclass, field

from core.chat.conversation import Call
from core.chat.reasoning import ReasoningSplitter, Thinking, possible_start
from core.chat.tool_format import MalformedError, ToolFormat


@dataclass(slots=True)
class Parsed:
    """The reasoning, content and complete tool calls that one piece of a reply adds."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """The incremental reasoning and tool-call parser for one reply."""

    def __init__(self, thinking: Thinking, tool_format: ToolFormat, names: Collection[str]) -> None:
        """`names` lists the functions that may be called. If it is empty, no tool calls are parsed."""
        self._splitter = ReasoningSplitter(thinking)
        self._finder = _CallFinder(tool_format, names) if names else None

    def feed(self, piece: str, final: bool) -> Parsed:
        """Add a piece of the reply, and return what can now be emitted. Set `final` on the last piece."""
        reasoning, answer = self._splitter.feed(piece, final)
        if self._finder is None:
            return Parsed(reasoning, answer)
        return Parsed(reasoning, *self._finder.feed(answer, final))


class _CallFinder:
    """Extracts tool calls from a streamed answer.

    A tool-call block is held back until it parses as calls to known functions. If it never does, it is emitted as
    content.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self._format = tool_format
        self._names = names
        self._held = ""
        self._opening: str | None = None
        """The opening marker of the block at the start of `_held`, or None outside a block."""
        self._may_be_bare = tool_format.bare
        self._blanks = ""
        """Trailing whitespace of the content. It is held back, and dropped if the reply has tool calls."""
        self._has_called = False

    def feed(self, piece: str, final: bool) -> tuple[str, list[Call]]:
        content, calls, seen = self._blanks, [], len(self._held)
        self._held += piece
        while True:
            if self._opening is None:
                content += self._take(self._seek_block(final))
                seen = 0
            if self._opening is None:
                break
            if found := self._read_block(len(self._opening), seen, final):
                calls += found
            elif final:
                content += self._take(len(self._opening))
            else:
                break
            self._opening = None
        self._has_called |= bool(calls)
        certain = content if final and not self._has_called else content.rstrip()
        self._blanks = content[len(certain) :]
        return certain, calls

    def _seek_block(self, final: bool) -> int:
        """Look for the next block, and record its opening marker. Return how many held characters are content."""
        text, opening = self._held, self._format.opening
        if self._may_be_bare and (head := text.lstrip()):
            self._may_be_bare = False
            if head.startswith("{"):
                self._opening = ""
                return len(text) - len(head)
        if (start := text.find(opening)) >= 0:
            self._opening = opening
            return start
        return len(text) if final else possible_start(text, opening)

    def _read_block(self, start: int, seen: int, final: bool) -> list[Call]:
        """Parse and consume the held block, or return no calls if that is not possible yet.

        A later attempt may succeed, because the closing marker may have been inside a string.
        """
        closing = self._format.closing
        if not (final or (closing and closing in self._held[max(seen - len(closing) + 1, 0) :])):
            return []
        try:
            calls, end = self._format.read(self._held, start, final)
        except MalformedError:
            return []
        if not all(call.name in self._names for call in calls):
            return []
        self._take(end)
        return calls

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
