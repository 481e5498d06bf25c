"""The messages and tools of a chat request, in OpenAI's format."""

from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from core.api.chat import Call, to_json
from core.api.models import Modality
from core.errors import RequestError

# Allows more than OpenAI does, because tool servers put dots, colons and slashes in names. None of these characters
# needs escaping in a tool call.
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,256}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Struct, omit_defaults=True):
    """A function that the model may call."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def described(self) -> dict[str, Any]:
        """Return the fields of this function that appear in the prompt."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in fields.items() if value is not None}

    def schema(self) -> dict[str, Any]:
        """Return the JSON schema that constrained decoding enforces on this function's arguments.

        A schema that simply lists its properties is taken to allow no others, unless it says otherwise.
        """
        schema = self.parameters or {"properties": {}}
        if "object" not in (kinds if isinstance(kinds := schema.get("type", "object"), list) else [kinds]):
            raise RequestError(f"the parameters of {self.name} must have the type object, not {kinds!r}", "tools")
        listed, required = schema.get("properties"), schema.get("required", [])
        plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
        complete = isinstance(listed, dict) and isinstance(required, list) and {*map(str, required)} <= listed.keys()
        return {**schema, "type": "object"} | ({"additionalProperties": False} if plain and complete else {})


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Named(Struct):
    name: str


class NamedChoice(Struct):
    function: Named
    type: Literal["function"] = "function"


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    """A tool call in an earlier assistant message."""

    function: PastFunction
    id: str | None = None
    type: Literal["function"] = "function"

    def checked(self) -> Call:
        """Convert to a `Call`, or raise `RequestError` if the arguments are not a JSON object."""
        name, given = self.function.name, self.function.arguments or {}
        try:
            arguments = msgspec.json.decode(given, type=dict[str, Any]) if isinstance(given, str) else given
        except ValueError as error:
            message = f"the arguments of an earlier call to {name} are not a JSON object: {error}"
            raise RequestError(message, "messages") from error
        return Call(name, given if isinstance(given, str) else to_json(arguments))


class Link(Struct):
    url: str


class InputAudio(Struct):
    data: str
    """The audio file in base64. Its format is detected from the bytes, whatever the client declares."""


_MODALITIES: dict[str, Modality] = {"image_url": "image", "audio_url": "audio", "input_audio": "audio"}


class ContentPart(Struct):
    type: str
    text: str | None = None
    image_url: Link | str | None = None
    audio_url: Link | str | None = None
    input_audio: InputAudio | None = None

    @property
    def source(self) -> str:
        """The URL or base64 data of an image or audio part."""
        if (given := getattr(self, self.type)) is None:
            raise RequestError(f"a part of type {self.type} needs its {self.type}", "messages")
        return given.url if isinstance(given, Link) else given.data if isinstance(given, InputAudio) else str(given)


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """An alias of `reasoning_content`."""
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    tools: Any = None

    def __post_init__(self) -> None:
        if self.function_call:
            raise ValueError("function_call is not supported; use tool_calls")
        if self.tools:
            raise ValueError("tools go beside the messages, not in one")
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")

    @property
    def attachments(self) -> list[tuple[Modality, str]]:
        """The modality and source of each image or audio part. Only user messages have any."""
        parts = self.content if isinstance(self.content, list) and self.role == "user" else []
        return [(_MODALITIES[part.type], part.source) for part in parts if part.type in _MODALITIES]

    @property
    def template_content(self) -> str | list[dict[str, str]]:
        """The content to pass to the chat template: plain text, or a list of parts if there are attachments.

        The template writes a placeholder for each image or audio part.
        """
        if not (isinstance(self.content, list) and self.attachments):
            return self.text
        return [
            {"type": _MODALITIES[part.type]} if part.type in _MODALITIES else {"type": "text", "text": _text(part)}
            for part in self.content
        ]

    @property
    def text(self) -> str:
        return "\n".join(map(_text, self.content)) if isinstance(self.content, list) else self.content or ""


class Conversation(Struct, kw_only=True):
    """The fields of a chat request that determine its prompt and how its reply is parsed."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: Effort | None = None

    @property
    def template_variables(self) -> dict[str, Any]:
        """The chat template's variables: those that `reasoning_effort` implies, and then `chat_template_kwargs`."""
        if (effort := self.reasoning_effort) is None:
            return self.chat_template_kwargs
        level = {} if effort == "none" else {"reasoning_effort": effort}
        return thinking_switches(effort != "none") | level | self.chat_template_kwargs

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def offered(self) -> list[Function]:
        """Return the functions that the prompt describes to the model: none if `tool_choice` is "none"."""
        functions = [tool.function for tool in self.tools]
        for name, count in Counter(each.name for each in functions).items():
            if count > 1:
                raise RequestError(f"tools has {count} functions named {name}", "tools")
        return [] if self.tool_choice == "none" else functions

    def callable(self) -> list[Function]:
        """Return the functions that the reply may call: only the named one, if `tool_choice` names one."""
        functions = self.offered()
        if isinstance(self.tool_choice, NamedChoice):
            name = self.tool_choice.function.name
            if not (functions := [each for each in functions if each.name == name]):
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
        if self.must_call and not functions:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        return functions


def thinking_switches(on: bool) -> dict[str, Any]:
    """Return the template variables that turn reasoning on or off. Each template reads one of them, or neither."""
    return {"enable_thinking": on, "thinking": on}


def _text(part: ContentPart) -> str:
    if part.type != "text":
        where = " outside a user's message" if part.type in _MODALITIES else ""
        raise RequestError(f"content of type {part.type!r} is not supported{where}", "messages")
    if part.text is None:
        raise RequestError("a text part needs its text", "messages")
    return part.text
