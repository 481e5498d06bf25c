"""`ChatFormat`, the declaration of a tool-call or reasoning format. Its implementation uses `core.api.chat`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

ChatFormatKind = Literal["tool_call", "reasoning"]
"""Which flag names a chat format: `--tool-call-parser` or `--reasoning-parser`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatFormat:
    """The declaration of the syntax in which a model calls tools, or marks its reasoning."""

    name: str
    """The value of the parser flag. It must be unique among formats of its kind, and cannot be `auto` or `none`."""
    kind: ChatFormatKind
    """Whether the format is of tool calls or of reasoning."""
    factory: str
    """The `module:attribute` path of a callable without arguments, usually a class, which planning never imports.

    It returns a `core.api.chat.ToolCallFormat` or a `core.api.chat.ReasoningFormat`, according to `kind`.
    """
    aliases: Sequence[str] = ()
    """Other values of the parser flag that select this format."""
    priority: int = 0
    """The format's rank among those that fit a chat template equally well. The built-in ones are below 0."""
    template: str = ""
    """The text of a Jinja chat template that writes this format. Only `core verify` uses it, to check the format."""
