"""The prompt of DeepSeek-V4, which ships no chat template.

The layout and the instructions are DeepSeek's, from the encoding example in that model's release (MIT licence,
copyright DeepSeek). The model was trained on them, so they are reproduced to the character.
"""

# ruff: noqa: E501, RUF001

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from core.api.chat import to_json
from core.api.models import RequestError

Message = Mapping[str, Any]

_THINK, _END_THINK = "<think>", "</think>"
_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_MAXIMUM_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""
_TOOLS = """

## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{schemas}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


def render(
    messages: Sequence[Message],
    tools: Sequence[Any] | None,
    variables: Mapping[str, Any],
    add_generation_prompt: bool = True,
) -> str:
    """Render a prompt from the arguments that a chat template would take.

    The reasoning of earlier turns is kept only in a conversation that has tools, or if `drop_thinking` is false.
    """
    thinking = bool(variables.get("thinking", variables.get("enable_thinking")))
    keeps_reasoning = bool(tools) or not variables.get("drop_thinking", True)
    turns = list(_turns(messages))
    last_user = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=-1)

    parts = [_BOS, _MAXIMUM_EFFORT if thinking and variables.get("reasoning_effort") == "max" else ""]
    for index, turn in enumerate(turns):
        thinks = thinking and (keeps_reasoning or index >= last_user)
        if turn["role"] == "assistant":
            parts += [turn.get("reasoning_content") or "", _END_THINK] if thinks else []
            parts += [turn["content"] or "", *_calls(turn.get("tool_calls", ())), _EOS]
            continue
        parts += [_USER if turn["role"] == "user" else "", turn["content"]]
        if index == 0 and tools:
            parts.append(_TOOLS.format(schemas="\n".join(to_json(tool["function"]) for tool in tools)))
        is_answered = turns[index + 1]["role"] == "assistant" if index + 1 < len(turns) else add_generation_prompt
        if index and is_answered:
            parts += [_ASSISTANT, _THINK if thinks else _END_THINK]
    return "".join(parts)


def _turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield a system turn, even if empty, and then the others. Tool results join the user's turn beside them."""
    if not messages or messages[0]["role"] != "system":
        yield {"role": "system", "content": ""}
    for role, run in groupby(messages, lambda each: "user" if each["role"] == "tool" else each["role"]):
        if role == "assistant":
            yield from run
        else:
            yield {"role": role, "content": "\n\n".join(map(_text, run))}


def _text(message: Message) -> str:
    return f"<tool_result>{message['content']}</tool_result>" if message["role"] == "tool" else str(message["content"])


def _calls(past: Sequence[Message]) -> Iterator[str]:
    if not past:
        return
    yield "\n\n<｜DSML｜tool_calls>\n"
    for function in (each["function"] for each in past):
        if not isinstance(arguments := function["arguments"], Mapping):  # Core then passes objects instead of text.
            raise RequestError("the arguments of an earlier tool call must be an object", "messages")
        yield f'<｜DSML｜invoke name="{function["name"]}">\n'
        yield "\n".join(
            f'<｜DSML｜parameter name="{key}" string="{to_json(isinstance(value, str))}">'
            f"{value if isinstance(value, str) else to_json(value)}</｜DSML｜parameter>"
            for key, value in arguments.items()
        )
        yield "\n</｜DSML｜invoke>\n"
    yield "</｜DSML｜tool_calls>"
