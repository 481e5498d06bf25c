"""Harmony, gpt-oss's format (`gpt-oss`). Reasoning, calls and the answer are messages on different channels."""

import re
from collections.abc import Mapping
from typing import Any

from core.api.chat import (
    Call,
    CallDelta,
    CallEnd,
    CallStart,
    ChannelFormat,
    MalformedError,
    MessageKind,
    Reader,
    Reading,
    Rules,
    Schemas,
    ToolCallFormat,
    literal,
)

_CHANNEL, _BODY, _FUNCTION = "<|channel|>", "<|message|>", "to=functions."
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_AFTER_NAME = r"/(<\|channel\|>commentary)?( ?<\|constrain\|>json| json)?<\|message\|>/"


class HarmonyChannels(ChannelFormat):
    """Harmony's channels. `analysis` is reasoning. `final` is the answer, and `commentary` is text before a call."""

    opening, closing = f"{_CHANNEL}analysis{_BODY}", _END
    answer_opening = f"{_CHANNEL}final{_BODY}"
    header_starts = _CHANNEL, " to=", "<|constrain|>", _BODY
    ends = _END, _CALL, _RETURN
    call_opening_rule = r"/(<\|channel\|>commentary)? /"

    def kind(self, header: str) -> MessageKind:
        if _FUNCTION in header:  # The model sometimes calls a function on the analysis channel.
            return "call"
        return "reasoning" if re.search(rf"{re.escape(_CHANNEL)}\s*analysis", header) else "text"

    def for_template(self, message: dict[str, Any]) -> dict[str, Any]:
        """Pass reasoning as `thinking`. Beside a call the template takes that or content, so they are joined."""
        if not (thinking := message.get("reasoning_content")):
            return message
        if "tool_calls" in message and message["content"]:
            return message | {"thinking": f"{thinking}\n{message['content']}", "content": ""}
        return message | {"thinking": thinking}


class HarmonyCalls(ToolCallFormat):
    """A call in harmony: a message to `functions.NAME`, which ends the reply. Its channel may come first."""

    opening, closing = _FUNCTION, ""
    inner_markers = _CHANNEL, "<|constrain|>", _BODY
    stop_markers = _CALL, _RETURN
    parallel = False

    def write_call(self, call: Call) -> str:
        return f"{call.name}{_CHANNEL}commentary json{_BODY}{call.arguments}"

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield CallStart((yield from reader.name()))
        yield from reader.stream([_BODY, _END, _CALL, self.opening], lambda piece: None)
        if not (yield from reader.accept(_BODY)):
            raise MalformedError("the call's header does not end")
        yield from reader.json(CallDelta)

    def read(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from self.read_call(reader, schemas)
        yield CallEnd()
        yield from reader.skip_space()
        if not ((yield from reader.at_end()) or (yield from reader.accept(_CALL)) or (yield from reader.accept(_END))):
            raise MalformedError("text follows the call's arguments")

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        return f"{literal(name)} {_AFTER_NAME} {rules.json(schema, lenient)}"
