"""Turns a chat request's `Output` into reply events, and counts the tokens that its reasoning took."""

from core.api.chat import CallEnd, Event, Reasoning
from core.chat.turn import Turn
from core.text.generation import Output
from core.text.tokenizer import Tokenizer


class ChatReply:
    """One reply to a chat request. Every chat protocol renders the events that `feed` returns."""

    def __init__(self, turn: Turn, tokenizer: Tokenizer) -> None:
        self.has_called = False
        """Whether the reply has made a complete tool call."""
        self._parser = turn.parser()
        self._tokenizer = tokenizer
        self._closing = turn.dialect.reasoning_format.closing.encode()
        self._has_reasoning: bool | None = None
        """None until the first event, since reasoning comes first or not at all."""
        self._is_closed = False
        self._tail = b""
        self._counted = 0

    @property
    def reasoning_tokens(self) -> int:
        """The number of tokens so far up to and including the closing tag, or 0 if the reply has no reasoning."""
        return self._counted if self._has_reasoning else 0

    def feed(self, output: Output) -> list[Event]:
        """Add new output, and return the events that are now certain."""
        events = self._parser.feed(output.text, final=output.finish_reason is not None)
        self.has_called |= CallEnd() in events
        if events and self._has_reasoning is None:
            self._has_reasoning = isinstance(events[0], Reasoning)
        if self._has_reasoning is not False:
            self._count(output.token_ids)
        return events

    def _count(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._is_closed:
                return
            self._counted += 1
            # The tag may take several tokens.
            self._tail = self._tail[-len(self._closing) :] + self._tokenizer.token_bytes(token)
            self._is_closed = self._closing in self._tail
