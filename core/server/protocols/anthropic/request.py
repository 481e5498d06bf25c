"""Translates a Messages request to the fields of a chat request."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from core.api.chat import to_json
from core.chat.conversation import thinking_switches
from core.server.client.limits import check_message_count
from core.server.protocols.anthropic.body import (
    UNIMPLEMENTED,
    AssistantTurn,
    Base64Source,
    ClientTool,
    Content,
    CountTokensBody,
    DocumentBlock,
    ImageBlock,
    MessagesBody,
    SearchResultBlock,
    SystemTurn,
    TextBlock,
    TextSource,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserTurn,
)
from core.server.protocols.parsing import parse
from core.server.protocols.translation import (
    Json,
    Transcript,
    extensions,
    function_tool,
    image_part,
    refuse_hosted_tools,
    schema_format,
    text_part,
    unpack_reasoning,
)

Body = TypeVar("Body", bound=CountTokensBody)
Block = TypeVar("Block")

# Claude Code starts its system prompt with a line for Anthropic's billing. It differs between requests, so in the
# prompt it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def translate(fields: Mapping[str, Any], kind: type[Body]) -> tuple[Body, Json]:
    """Parse a request's fields as `kind`. Return the body, and the chat request that means the same."""
    check_message_count(fields.get("messages"), "messages")
    refuse_hosted_tools(fields.get("tools"), served=["custom"])
    body = parse(fields, kind, UNIMPLEMENTED)
    choice, output_format = body.tool_choice, body.output_config.format or body.output_format
    modes = {"any": "required", "tool": {"function": {"name": choice.name}}}
    chat = extensions(fields, body, UNIMPLEMENTED) | _messages(body)
    chat |= {
        "model": body.model,
        "tools": list(map(_tool, body.tools)),
        "tool_choice": modes.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": body.output_config.effort or chat.get("reasoning_effort"),
        "response_format": output_format and schema_format(output_format.schema),
    }
    if body.thinking and isinstance(variables := chat.get("chat_template_kwargs") or {}, dict):
        chat["chat_template_kwargs"] = thinking_switches(body.thinking.type != "disabled") | variables
    if isinstance(body, MessagesBody):
        chat |= {name: getattr(body, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "stream")}
        chat["stop"] = body.stop_sequences or chat.get("stop")
    return body, chat


def _tool(tool: ClientTool) -> Json:
    examples = [f"Example input: {to_json(each)}" for each in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _messages(body: CountTokensBody) -> Json:
    """Return the chat request's `messages`, and the fields that make the reply continue a last assistant turn."""
    transcript = Transcript()
    if system := [each for each in _blocks(body.system) if not each.text.startswith(_BILLING_HEADER)]:
        transcript.say("system", _parts(system))
    for turn in body.messages:
        match turn:
            case UserTurn():
                _add_user_turn(turn, transcript)
            case AssistantTurn():
                _add_assistant_turn(turn, transcript)
            case SystemTurn():
                transcript.say("system", _parts(turn.content), merge=True)
    messages = transcript.messages()
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    return {"messages": messages}


def _add_user_turn(turn: UserTurn, transcript: Transcript) -> None:
    blocks = _blocks(turn.content)
    # Results come first wherever they stand, because templates need them directly after their calls.
    for block in blocks:
        if isinstance(block, ToolResultBlock):
            failure = [text_part("The tool failed.")] if block.is_error else []
            transcript.result(block.tool_use_id, failure + _parts(block.content or ""))
    said = [block for block in blocks if not isinstance(block, ToolResultBlock)]
    if said or not blocks:
        transcript.say("user", _parts(said), merge=True)


def _add_assistant_turn(turn: AssistantTurn, transcript: Transcript) -> None:
    for block in _blocks(turn.content):
        match block:
            case TextBlock(text) if text:
                transcript.say("assistant", [text_part(text)])
            case ThinkingBlock():
                transcript.reason(block.thinking or unpack_reasoning(block.signature))
            case ToolUseBlock():
                transcript.call(block.id, block.name, block.input)


def _blocks(content: str | Sequence[Block]) -> Sequence[Block | TextBlock]:
    if isinstance(content, str):
        return [TextBlock(content)] if content else []
    return content


def _parts(content: str | Sequence[Content]) -> list[Json]:
    parts = []
    for block in _blocks(content):
        match block:
            case TextBlock(text) | ToolReferenceBlock(text):
                parts.append(text_part(text))
            case ImageBlock(source):
                parts.append(image_part(source.data if isinstance(source, Base64Source) else source.url))
            case DocumentBlock(document):
                parts += [text_part(each) for each in (block.title, block.context) if each]
                parts += _parts(document.data if isinstance(document, TextSource) else document.content)
            case SearchResultBlock():
                parts += [text_part(block.title), text_part(block.source), *_parts(block.content)]
    return parts
