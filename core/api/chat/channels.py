"""`ChannelFormat`, the base class of the reasoning formats in which a reply is a series of messages."""

from abc import ABC, abstractmethod
from typing import Literal

from core.api.chat.lark import literal
from core.api.chat.reasoning import Probe, ReasoningFormat

MessageKind = Literal["reasoning", "text", "call"]
"""What a message of a reply holds: reasoning, text for the user, or tool calls."""


class ChannelFormat(ReasoningFormat, ABC):
    """A format whose reply is a series of messages, each with a header that says what it holds, as in harmony.

    The prompt ends where the first header begins. `opening` is the whole header of a reasoning message, through `body`,
    and `closing` is the marker that ends one. In a call's message, core looks for the tool-call format's `opening`.
    """

    answer_opening: str
    """The whole header of the answer's message, through `body`."""
    header_starts: tuple[str, ...]
    """The ways in which a header can begin. A message that begins otherwise has none, and is text."""
    ends: tuple[str, ...]
    """Every marker that ends a message."""
    body = "<|message|>"
    """The marker that ends a header."""
    next_message = "<|start|>assistant"
    """The text between the end of one message and the header of the next."""
    call_opening_rule = ""
    """The Lark expression for what a call's message has before the tool-call format's `opening`."""
    shared_start: tuple[str, ...] = ()
    """The terminals with which a call's message begins, if `opening` and `answer_opening` begin with their text too.

    A grammar's lexer never backs out of a longer terminal, so those two headers must be split at the same places.
    """

    @abstractmethod
    def kind(self, header: str) -> MessageKind:
        """Return what the message with this header holds. `header` does not include `body`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.answer_opening, self.next_message, *self.header_starts, *self.ends

    def split_header(self, header: str) -> tuple[str, str]:
        """Return the Lark expression for `shared_start`, and the rest of this header."""
        return " ".join(map(literal, self.shared_start)), header.removeprefix("".join(self.shared_start))

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        """Return whether the template puts `answer_opening` before an earlier answer."""
        question = {"role": "user", "content": "?"}
        return f"{self.answer_opening}So." in probe(question, {"role": "assistant", "content": "So."}, question)
