"""The prompt of DeepSeek V3.2, which ships no chat template.

The layout and the wording about tools are DeepSeek's, from the encoding example in that model's release (MIT licence,
copyright 2025 DeepSeek). The model was trained on them, so they are reproduced to the character.
"""

# ruff: noqa: E501, RUF001

from collections.abc import Mapping, Sequence
from typing import Any

from core.api.chat import to_json
from core.chat.conversation import arguments_object

THINK, END_THINK = "<think>", "</think>"
_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_TOOLS = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{functions}
</functions>
"""


def render(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None,
    variables: Mapping[str, Any],
    add_generation_prompt: bool = True,
) -> str:
    """Render a DeepSeek V3.2 prompt from the arguments that a chat template would take.

    Reasoning is kept only in the messages that follow the last user message.
    """
    thinking = bool(variables.get("thinking", variables.get("enable_thinking")))
    roles = [message["role"] for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    leading = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    parts = [_BOS, "\n\n".join(message["content"] for message in messages[:leading])]
    if tools:
        parts += ["\n\n", _TOOLS.format(functions="\n".join(to_json(tool["function"]) for tool in tools))]
    for index, message in enumerate(messages[leading:], leading):
        thinks = thinking and index >= last_user
        cue = THINK if thinks else END_THINK
        match message["role"]:
            case "system":
                parts.append(message["content"])
            case "user":
                parts += [_USER, message["content"], _ASSISTANT, cue]
            case "assistant":
                parts += [message.get("reasoning_content", ""), END_THINK] if thinks else []
                parts += [message["content"], _calls(message.get("tool_calls", ())), _EOS]
            case "tool":
                parts += [] if index and roles[index - 1] == "tool" else ["\n\n<function_results>"]
                parts += ["\n<result>", message["content"], "</result>"]
                parts += [] if roles[index + 1 : index + 2] == ["tool"] else ["\n</function_results>\n\n", cue]
    prompt = "".join(parts)
    if add_generation_prompt or roles[-1] not in ("user", "tool"):
        return prompt
    return prompt.removesuffix(cue).removesuffix(_ASSISTANT)


def _calls(past: Sequence[Mapping[str, Any]]) -> str:
    if not past:
        return ""
    lines = ["", "", "<｜DSML｜function_calls>"]
    for function in (each["function"] for each in past):
        given = function["arguments"]
        arguments = arguments_object(given) if isinstance(given, str) else given
        parameters = [_parameter(*each) for each in arguments.items()]
        lines += [f'<｜DSML｜invoke name="{function["name"]}">', "\n".join(parameters), "</｜DSML｜invoke>"]
    return "\n".join([*lines, "</｜DSML｜function_calls>"])


def _parameter(key: str, value: Any) -> str:
    is_string, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
    return f'<｜DSML｜parameter name="{key}" string="{is_string}">{text}</｜DSML｜parameter>'
