"""The messages and tools of a chat request, in OpenAI's format."""

from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from core.api.chat import to_json
from core.api.models import Modality
from core.errors import RequestError
from core.grammar.schemas import closed, lists_its_properties

# Allows more than OpenAI does, because tool servers put dots, colons and slashes in names. None of these characters
# needs escaping in a tool call.
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,256}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
INVALID_JSON = "invalid_json"
"""The name of the argument that holds an earlier call's text, if that is not a JSON object."""


class Function(Struct, omit_defaults=True):
    """A function that the model may call."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def described(self, in_full: bool = False) -> dict[str, Any]:
        """Return the fields of this function that appear in the prompt. `in_full` gives omitted ones empty values."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        if in_full:
            no_parameters = {"type": "object", "properties": {}}
            return fields | {"description": self.description or "", "parameters": self.parameters or no_parameters}
        return {key: value for key, value in fields.items() if value is not None}

    def schema(self) -> dict[str, Any]:
        """Return the JSON schema that constrained decoding enforces on this function's arguments.

        A schema that simply lists its properties is taken to allow no others, unless it says otherwise. Under `strict`,
        so is each object within it.
        """
        schema = self.parameters or {"properties": {}}
        if "object" not in (kinds if isinstance(kinds := schema.get("type", "object"), list) else [kinds]):
            raise RequestError(f"the parameters of {self.name} must have the type object, not {kinds!r}", "tools")
        plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
        no_others = {"additionalProperties": False} if plain and lists_its_properties(schema) else {}
        return (closed(schema) if self.strict else schema) | {"type": "object"} | no_others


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

    @property
    def text(self) -> str:
        """The arguments as text, which need not be JSON."""
        given = self.arguments or {}
        return given if isinstance(given, str) else to_json(given)


def arguments_object(text: str) -> dict[str, Any]:
    """Decode the arguments of an earlier call, for a template or format that needs an object.

    A model may have been cut off, or have written something else. That text is kept as the value of one argument.
    """
    try:
        return msgspec.json.decode(text, type=dict[str, Any] | None) or {}
    except ValueError:
        return {INVALID_JSON: text}


class PastCall(Struct):
    """A tool call in an earlier assistant message."""

    function: PastFunction
    id: str | None = None
    type: Literal["function"] = "function"


class Link(Struct):
    url: str


class InputAudio(Struct):
    data: str
    """The audio file in base64. Its format is detected from the bytes, whatever the client declares."""


_MODALITIES: dict[str, Modality] = {"image_url": "image", "audio_url": "audio", "input_audio": "audio"}
_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "refusal"})
_REASONING_TYPES = frozenset({"thinking", "reasoning", "redacted_thinking"})


class ContentPart(Struct):
    type: str
    text: str | None = None
    image_url: Link | str | None = None
    audio_url: Link | str | None = None
    input_audio: InputAudio | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None

    @property
    def thought(self) -> str:
        """The text of a reasoning part. Mistral's clients nest text parts in it."""
        given = self.thinking or self.text or ""
        return given if isinstance(given, str) else "\n".join(map(_text, given))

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
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(_text(part) for part in self.content if not self._is_reasoning(part))

    @property
    def thought(self) -> str:
        """The message's reasoning, from its own field or else from its parts."""
        parts = filter(self._is_reasoning, self.content if isinstance(self.content, list) else [])
        return self.reasoning_content or self.reasoning or "\n".join(filter(None, (part.thought for part in parts)))

    @property
    def is_system(self) -> bool:
        """Whether the role is `system`, or OpenAI's newer name for it, `developer`."""
        return self.role in ("system", "developer")

    def _is_reasoning(self, part: ContentPart) -> bool:
        return self.role == "assistant" and part.type in _REASONING_TYPES


class Conversation(Struct, kw_only=True):
    """The fields of a chat request that determine its prompt and how its reply is parsed."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: Effort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    """Whether the prompt opens a new assistant's turn. By default it does, unless the final message is continued."""

    @property
    def template_variables(self) -> dict[str, Any]:
        """The chat template's variables: those that other fields imply, and then `chat_template_kwargs`."""
        implied: dict[str, Any] = {"verbosity": self.verbosity} if self.verbosity else {}
        if effort := self.reasoning_effort:
            implied |= thinking_switches(effort != "none") | ({} if effort == "none" else {"reasoning_effort": effort})
        return implied | self.chat_template_kwargs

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
    if part.type not in _TEXT_TYPES:
        where = " outside a user's message" if part.type in _MODALITIES else ""
        raise RequestError(f"content of type {part.type!r} is not supported{where}", "messages")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise RequestError(f"a {part.type} part needs its text", "messages")
    return text
