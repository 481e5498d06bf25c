"""The request bodies of `/v1/messages` and `/v1/messages/count_tokens`.

Fields that cannot change the reply, such as `cache_control` and `metadata`, are not declared, and so are ignored.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from core.chat.conversation import Effort, ToolName
from core.server.protocols.parsing import Unimplemented
from core.server.protocols.translation import CHAT_ONLY

UNIMPLEMENTED: Unimplemented = {
    **CHAT_ONLY,
    "mcp_servers": ([],),
    # Claude Code sends an edit that keeps everything.
    "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    **dict.fromkeys(["container", "compaction", "thread", "resumption"], ()),
}


class TextBlock(Struct, tag="text"):
    text: str


class Base64Source(Struct, tag="base64"):
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource


class TextSource(Struct, tag="text"):
    data: str


class ContentSource(Struct, tag="content"):
    content: str | list[TextBlock | ImageBlock]


class Citations(Struct):
    enabled: bool | None = None

    def __post_init__(self) -> None:
        if self.enabled:
            raise ValueError("citations are not supported")


class DocumentBlock(Struct, tag="document"):
    """A document that is given as text. A PDF is refused."""

    source: TextSource | ContentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: Citations | None = None


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """A result of the client's own tool search. The tool is already in the prompt, since none is deferred."""

    tool_name: str


Content = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Content] | None = None
    is_error: bool | None = None


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Reasoning that only Anthropic can read. It is left out of the prompt."""


class UserTurn(Struct, tag_field="role", tag="user"):
    content: str | list[Content | ToolResultBlock]


class AssistantTurn(Struct, tag_field="role", tag="assistant"):
    content: str | list[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock]


class SystemTurn(Struct, tag_field="role", tag="system"):
    content: str | list[TextBlock]


class ClientTool(Struct):
    name: ToolName
    input_schema: dict[str, Any]
    description: str | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and self.name is None:
            raise ValueError("this type needs a name")


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Struct, kw_only=True):
    """The fields of a Messages request that determine its prompt."""

    model: str | None = None
    messages: Annotated[list[UserTurn | AssistantTurn | SystemTurn], Meta(min_length=1)]
    system: str | list[TextBlock] = ""
    tools: list[ClientTool] = field(default_factory=list)
    tool_choice: ToolUseChoice = field(default_factory=lambda: ToolUseChoice("auto"))
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """The name that `output_config.format` had in its beta."""


class MessagesBody(CountTokensBody, kw_only=True):
    """The body of a Messages request. It may also have the sampling fields of a chat request."""

    max_tokens: Annotated[int, Meta(ge=0)]
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False
