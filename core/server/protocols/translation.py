"""What `/v1/responses` and `/v1/messages` share to translate their bodies to a chat request."""

import base64
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from core.errors import RequestError
from core.server.protocols.parsing import Unimplemented

Json = dict[str, Any]

CHAT_ONLY: Unimplemented = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "return_token_ids": (False,),
    "max_completion_tokens": (),
    "response_format": (),
}
"""Fields of a chat request that the other protocols name differently, or whose results they have no place for."""

_PACKED = "core-reasoning:"


def extensions(fields: Mapping[str, Any], body: Struct, unimplemented: Unimplemented) -> Json:
    """Return the fields that a protocol's `body` does not know, such as `seed`. They mean what they do in chat."""
    own = {*body.__struct_fields__, *unimplemented}
    return {name: value for name, value in fields.items() if name not in own}


def refuse_hosted_tools(tools: object, served: Container[str]) -> None:
    """Refuse by name any tool whose type is not in `served`. Other faults are left for the parser."""
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        if isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind not in served:
            message = f"tools[{index}]: the hosted or built-in tool {kind!r} is not supported"
            raise RequestError(f"{message}; send only tools that the client defines and runs", f"tools[{index}].type")


def pack_reasoning(text: str) -> str:
    """Encode reasoning for a field that clients send back unread. It is not encrypted: it is the client's own reply."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Return the reasoning in a value from `pack_reasoning`. Another server's value gives none."""
    if not (packed and packed.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError as error:
        raise RequestError(f"earlier reasoning was changed before it was sent back: {error}", "messages") from error


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def schema_format(schema: Json, strict: bool | None = None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


@dataclass(slots=True)
class _Message:
    role: str
    parts: list[Json] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def as_json(self) -> Json:
        optional = {"reasoning_content": "\n".join(self.reasoning), "tool_calls": self.calls}
        message = {"role": self.role, "content": self.parts, "tool_call_id": self.call_id}
        return message | {name: value for name, value in optional.items() if value}


class Transcript:
    """Builds chat messages from a flat run of texts, reasoning, tool calls and their results.

    What the assistant wrote in a row becomes one message, as chat templates expect.
    """

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._images: list[Json] = []
        """The images of the latest tool results. Templates take images only from the user, so they follow the results.
        """

    def say(self, role: str, parts: list[Json], merge: bool = False) -> None:
        """Add content. With `merge`, it continues the last message if that has the same role."""
        self._open(role, merge or role == "assistant" or bool(self._images)).parts += parts

    def reason(self, text: str) -> None:
        if text:
            self._open("assistant").reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._open("assistant").calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str | None, parts: list[Json]) -> None:
        self._images += [part for part in parts if part["type"] != "text"]
        self._messages.append(_Message("tool", [part for part in parts if part["type"] == "text"], call_id=call_id))

    def messages(self) -> list[Json]:
        self._show_images()
        return [each.as_json() for each in self._messages]

    def _open(self, role: str, merge: bool = True) -> _Message:
        self._show_images()
        if not (merge and self._messages and self._messages[-1].role == role):
            self._messages.append(_Message(role))
        return self._messages[-1]

    def _show_images(self) -> None:
        if self._images:
            self._messages.append(_Message("user", self._images))
            self._images = []
