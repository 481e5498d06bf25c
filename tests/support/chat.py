"""Tool calls in each model family's format, written independently of the code under test."""

# ruff: noqa: RUF001

import json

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


def qwen(calls):
    return "\n".join(f"<tool_call>\n{_json({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls)


def llama3(calls):
    return "; ".join(_json({"name": name, "parameters": given}) for name, given in calls)


WRITERS = {each.__name__: each for each in (deepseekv3, deepseekv31, deepseekv32, qwen, llama3)}
"""Writers of each format, by parser name. Each takes a list of (name, arguments) pairs."""
