"""The request body of `/v1/responses`.

Fields that cannot change the reply, such as `prompt_cache_key` and `user`, are not declared, and so are ignored.
"""

from typing import Any, Literal

from msgspec import Struct, field

from core.chat.conversation import Effort, ToolName
from core.server.protocols.parsing import Unimplemented
from core.server.protocols.translation import CHAT_ONLY

UNIMPLEMENTED: Unimplemented = {
    **CHAT_ONLY,
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    **dict.fromkeys(["conversation", "prompt", "moderation", "messages", "max_tokens"], ()),
}


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str


class Refusal(Struct, tag="refusal"):
    refusal: str


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None

    def __post_init__(self) -> None:
        if self.image_url is None:
            raise ValueError("an image needs a data: URL as its image_url; file_id is not supported")


Parts = str | list[InputText | OutputText | Refusal | InputImage]


class MessageItem(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningPart(Struct):
    text: str


class ReasoningItem(Struct, tag="reasoning"):
    content: list[ReasoningPart] | None = None
    summary: list[ReasoningPart] | None = None
    encrypted_content: str | None = None


class FunctionCallItem(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutputItem(Struct, tag="function_call_output"):
    output: Parts
    call_id: str | None = None


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output"):
    pass


class ItemReference(Struct, tag="item_reference"):
    """An output item of a stored response."""

    id: str


Item = (
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | FunctionOutputItem | CustomOutputItem
) | ItemReference


class FunctionTool(Struct, tag="function"):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FreeText(Struct, tag="text"):
    pass


class InputGrammar(Struct, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Struct, tag="custom"):
    """A tool whose input is a text, instead of JSON."""

    name: ToolName
    description: str | None = None
    format: FreeText | InputGrammar | None = None


class NamespaceTool(Struct, tag="namespace"):
    name: ToolName
    tools: list[FunctionTool | CustomTool]
    description: str = ""


class FunctionChoice(Struct, tag="function", omit_defaults=True):
    name: str
    namespace: str | None = None


class CustomChoice(FunctionChoice, tag="custom"):
    pass


class AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[FunctionChoice | CustomChoice]


class ObjectFormat(Struct, tag="json_object"):
    pass


class SchemaFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: FreeText | ObjectFormat | SchemaFormat | None = field(default_factory=FreeText)


class ReasoningConfig(Struct):
    effort: Effort | None = None


class ResponsesBody(Struct, kw_only=True):
    """The body of a Responses request. It may also have the sampling fields of a chat request."""

    model: str | None = None
    input: str | list[Item] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[FunctionTool | CustomTool | NamespaceTool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | CustomChoice | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include: list[str] = field(default_factory=list)
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    stream: bool = False
