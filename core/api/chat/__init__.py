"""What a plugin needs to implement a chat format: the syntax in which a model calls tools or marks its reasoning.

Declare the format with `core.api.ChatFormat`, whose factory returns a `ToolCallFormat` or a `ReasoningFormat`.
"""

from core.api.chat.channels import ChannelFormat, MessageKind
from core.api.chat.events import CallDelta, CallEnd, CallStart, Event, Reasoning, Text
from core.api.chat.lark import Rules, either, literal
from core.api.chat.reader import MalformedError, Reader, Reading, from_json, to_json
from core.api.chat.reasoning import Probe, ReasoningFormat
from core.api.chat.tool_calls import Call, Schemas, ToolCallFormat

__all__ = [
    "Call",
    "CallDelta",
    "CallEnd",
    "CallStart",
    "ChannelFormat",
    "Event",
    "MalformedError",
    "MessageKind",
    "Probe",
    "Reader",
    "Reading",
    "Reasoning",
    "ReasoningFormat",
    "Rules",
    "Schemas",
    "Text",
    "ToolCallFormat",
    "either",
    "from_json",
    "literal",
    "to_json",
]
