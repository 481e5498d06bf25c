"""`ToolCallFormat`, the base class of tool-call formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core.api.chat.events import CallEnd
from core.api.chat.lark import Rules
from core.api.chat.reader import Reader, Reading

Schemas = Mapping[str, Mapping[str, Any]]
"""The `parameters` of each function that may be called, by name. They come from the client, and may be invalid."""


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call."""

    name: str
    """The name of the function."""
    arguments: str
    """The arguments, as the text of a JSON object."""


class ToolCallFormat(ABC):
    """One model family's syntax for tool calls: how to write them, parse them and enforce them with a grammar.

    A block of calls consists of `opening`, `block_start`, the calls joined by `separator`, `padding` and `closing`. One
    instance serves all requests, so it must keep no state.
    """

    opening: str
    """The marker that starts a block."""
    closing: str
    """The marker that ends a block, or empty if a block runs to the end of the reply."""
    block_start = ""
    """The text between `opening` and the first call. A format that has any must consume it in its own `read`."""
    separator = ""
    """The text between two calls."""
    padding = ""
    """The whitespace between the last call and `closing`."""
    inner_markers: tuple[str, ...] = ()
    """Other markers within a block. Any that are special tokens are kept in the text for the parser."""
    bare = False
    """Whether `opening` is optional, so that a reply that begins with `{` may be a block."""
    opening_is_reserved = True
    """Whether `opening` never occurs in ordinary text. If it does, as `[` does, no grammar can mix text and calls."""
    parallel = True
    """Whether the model may be asked for several calls in one turn."""
    stop_markers: tuple[str, ...] = ()
    """Special tokens that end a reply, even if the checkpoint does not list them among its EOS tokens."""

    @abstractmethod
    def write_call(self, call: Call) -> str:
        """Return the text of one call, as the model would write it."""

    @abstractmethod
    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        """Parse one call: yield its `CallStart`, then its arguments as `CallDelta` events. Raises `MalformedError`.

        Core checks that the function is known, and that the arguments add up to a JSON object.
        """

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str | None:
        """Return the Lark expression for one call whose arguments fit `schema`. Pass `lenient` on to `Rules.json`.

        The default is None, for a format with no grammar. A request that needs calls enforced then gets a 400.
        """
        return None

    def call_id(self, name: str, index: int) -> str | None:
        """Return the id that the template needs for a conversation's call number `index`, or None if any will do.

        This id appears only in the prompt. Clients get and send ids of the usual kind.
        """
        return None

    def variants(self) -> Sequence["ToolCallFormat"]:
        """Return the versions of the syntax that share this format's name. Core uses the one that a template writes."""
        return [self]

    @property
    def markers(self) -> tuple[str, ...]:
        """Every marker of the format."""
        return self.opening, self.closing, *self.inner_markers

    def write(self, calls: Sequence[Call]) -> str:
        """Return the text of a block that holds these calls."""
        block = self.block_start + self.separator.join(map(self.write_call, calls)) + self.padding + self.closing
        return block if self.bare else self.opening + block

    def read(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        """Parse a block from just after `opening`, with a `CallEnd` after each call. The reply's end also closes it."""
        while True:
            yield from reader.skip_space()
            yield from self.read_call(reader, schemas)
            yield CallEnd()
            yield from reader.skip_space()
            if self.closing and (yield from reader.accept(self.closing)):
                return
            yield from reader.accept(self.separator.strip())
            yield from reader.skip_space()
            if (yield from reader.at_end()):
                return
