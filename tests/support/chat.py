"""Tool calls in each model family's format, written independently of the code under test."""

# ruff: noqa: RUF001

import json

from core.api.chat import ToolCallFormat
from core.backends.chat import core_chat_formats
from core.chat.formats import load_formats

DECLARED = core_chat_formats()
TOOL_FORMATS, _ = load_formats(DECLARED, "tool_call", ToolCallFormat, "auto")
del TOOL_FORMATS["gpt-oss"], TOOL_FORMATS["muse"]  # Their calls are messages, so they have tests of their own.

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["C", "F"]}},
            "required": ["city"],
        },
    },
}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _deepseek(calls, joiner):
    body = joiner.join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in calls)
    return f"<｜tool▁calls▁begin｜>{body}<｜tool▁calls▁end｜>"


def deepseekv3(calls):
    return _deepseek([f"function<｜tool▁sep｜>{name}\n```json\n{_json(given)}\n```" for name, given in calls], "\n")


def deepseekv31(calls):
    return _deepseek([f"{name}<｜tool▁sep｜>{_json(given)}" for name, given in calls], "")


def deepseekv32(calls):
    lines = ["<｜DSML｜function_calls>"]
    for name, given in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        for key, value in given.items():
            rest = f'"true">{value}' if isinstance(value, str) else f'"false">{_json(value)}'
            lines.append(f'<｜DSML｜parameter name="{key}" string={rest}</｜DSML｜parameter>')
        lines += [""] * (not given) + ["</｜DSML｜invoke>"]
    return "\n".join([*lines, "</｜DSML｜function_calls>"])


def deepseekv4(calls):
    return deepseekv32(calls).replace("｜DSML｜function_calls>", "｜DSML｜tool_calls>")


def qwen(calls):
    return "\n".join(f"<tool_call>\n{_json({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls)


def llama3(calls):
    return "; ".join(_json({"name": name, "parameters": given}) for name, given in calls)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _elements(given, pattern):
    return "".join(pattern.format(key, _raw(value)) for key, value in given.items())


def qwen3_coder(calls):
    element = "<parameter={}>\n{}\n</parameter>\n"
    bodies = (f"<function={name}>\n{_elements(given, element)}</function>" for name, given in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def glm(calls, gap="\n"):
    element = f"<arg_key>{{}}</arg_key>{gap}<arg_value>{{}}</arg_value>{gap}"
    return gap.join(f"<tool_call>{name}{gap}{_elements(given, element)}</tool_call>" for name, given in calls)


def glm47(calls):
    return glm(calls, gap="")


def minimax_m2(calls):
    element = '<parameter name="{}">{}</parameter>\n'
    body = "".join(f'<invoke name="{name}">\n{_elements(given, element)}</invoke>\n' for name, given in calls)
    return f"<minimax:tool_call>\n{body}</minimax:tool_call>"


def kimi_k2(calls):
    call = "<|tool_call_begin|>functions.{}:{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
    body = "".join(call.format(name, index, _json(given)) for index, (name, given) in enumerate(calls))
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def _gemma4(value):
    if isinstance(value, dict):
        keys = {
            key: key if key.replace(" ", "_").isidentifier() and key == key.strip() else _gemma4(key) for key in value
        }
        return "{" + ",".join(f"{keys[key]}:{_gemma4(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma4, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def gemma4(calls):
    return "".join(f"<|tool_call>call:{name}{_gemma4(given)}<tool_call|>" for name, given in calls)


def mistral(calls):
    return "[TOOL_CALLS] " + _json([{"name": name, "arguments": given} for name, given in calls])


def pythonic(calls):
    def literal(value):
        return _json(value) if isinstance(value, str) else repr(value)

    written = (name + "(" + ", ".join(f"{k}={literal(v)}" for k, v in given.items()) + ")" for name, given in calls)
    return f"[{', '.join(written)}]"


WRITERS = {name: globals()[name.replace("-", "_")] for name in TOOL_FORMATS}
"""Writers of each format, by parser name. Each takes a list of (name, arguments) pairs."""
