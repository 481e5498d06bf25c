"""The events that a reply is parsed into, in the order in which the model wrote them. Chat routes render these."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str
    """The new text, without the reasoning tags."""


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the reply's content."""

    text: str
    """The new text."""


@dataclass(frozen=True, slots=True)
class CallStart:
    """The start of a tool call. Only `CallDelta` events follow it, until its `CallEnd`."""

    name: str
    """The name of the function."""


@dataclass(frozen=True, slots=True)
class CallDelta:
    """A piece of the current tool call's arguments."""

    arguments: str
    """The new text. Joined together, the pieces of a complete call are one JSON object."""


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The end of the current tool call."""

    complete: bool = True
    """False if the call was malformed or cut off. Its arguments are then not valid JSON, and its text follows."""


Event = Reasoning | Text | CallStart | CallDelta | CallEnd
"""Any event of a parsed reply."""
