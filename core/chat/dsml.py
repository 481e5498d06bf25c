"""DSML, DeepSeek V3.2's tool-call format: an XML-like element for each argument, holding raw text or JSON."""

# ruff: noqa: RUF001  (DeepSeek's markers are written with full-width bars.)

import json
import re
from typing import Any

from core.chat.conversation import Call, Function, to_json
from core.chat.tool_format import ToolFormat, decode, expect, read_object, skip_space
from core.grammar.lark import Rules, either, literal

_END_INVOKE, _END_PARAMETER = "</｜DSML｜invoke>", "</｜DSML｜parameter>"
_INVOKE = re.compile(r'<｜DSML｜invoke\s+name="([^"]+)"\s*>\s*')
_PARAMETER = re.compile(rf'<｜DSML｜parameter\s+name="([^"]*)"\s+string="(true|false)"\s*>(.*?){_END_PARAMETER}', re.S)
_END = re.compile(rf"\s*{_END_INVOKE}")
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_REFERENCE_TO_NO_DEFINITION = re.compile(r'"\$ref": "(?!#/\$defs/)')


class DeepSeekV32(ToolFormat):
    """DeepSeek V3.2's tool-call format (`--tool-call-parser deepseekv32`)."""

    opening, closing = "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"
    padding = "\n"

    def write_call(self, call: Call) -> str:
        parameters = [
            _parameter(key, isinstance(value, str)) + (value if isinstance(value, str) else to_json(value))
            for key, value in json.loads(call.arguments).items()
        ]
        body = "".join(each + _END_PARAMETER for each in parameters) or "\n"
        return f"{_invoke(call.name)}{body}\n{_END_INVOKE}"

    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        invoke = expect(_INVOKE, text, start)
        if text.startswith("{", end := invoke.end()):
            arguments, end = read_object(text, end)
        else:
            values = {}
            while parameter := _PARAMETER.match(text, end):
                key, is_string, value = parameter.groups()
                values[key] = value if is_string == "true" else decode(value, Any)
                end = skip_space(text, parameter.end())
            arguments = to_json(values)
        return Call(invoke[1], arguments), expect(_END, text, end).end()

    def call_rule(self, function: Function, rules: Rules) -> str:
        schema, lenient = function.schema(), not function.strict
        if _is_a_list_of_properties(schema):
            definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
            required = schema.get("required", [])
            body = " ".join(
                f"({_parameter_rule(key, own, definitions, lenient, rules)})" + "?" * (key not in required)
                for key, own in schema["properties"].items()
            )
        else:
            body = literal("\n") + " " + rules.json(schema, lenient)
        ends = either(literal(f"\n{_END_INVOKE}"), literal(f"\n\n{_END_INVOKE}"))
        return f"{literal(_invoke(function.name))} {body} {ends}"


def _invoke(name: str) -> str:
    return f'\n<｜DSML｜invoke name="{name}">'


def _parameter(key: str, is_string: bool) -> str:
    return f'\n<｜DSML｜parameter name="{key}" string="{to_json(is_string)}">'


def _is_a_list_of_properties(schema: dict[str, Any]) -> bool:
    """Whether a schema is a plain list of properties, so that each can be enforced in its own element.

    Any other schema is enforced on a single JSON object, which replaces the elements.
    """
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= {*_ANNOTATIONS, "properties", "required", "additionalProperties", "$defs", "$schema"}
        and schema.get("additionalProperties") is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all('"' not in key and isinstance(own, dict) for key, own in properties.items())
        and not _REFERENCE_TO_NO_DEFINITION.search(to_json(schema))
    )


def _parameter_rule(key: str, schema: dict[str, Any], definitions: dict[str, Any], lenient: bool, rules: Rules) -> str:
    """Return the Lark rule for one argument's element.

    A string is raw text, as the model expects, unless it has a constraint such as a pattern or a length, which can be
    enforced only on JSON.
    """
    as_text, choices = literal(_parameter(key, True)), schema.get("enum")
    if schema.get("type") == "string" and schema.keys() <= {*_ANNOTATIONS, "enum"}:
        if choices is None:
            return f"{as_text} {rules.through(_END_PARAMETER)}"
        if isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices):
            return f"{as_text} {either(*(literal(each + _END_PARAMETER) for each in choices))}"
    return f"{literal(_parameter(key, False))} {rules.json(schema | definitions, lenient)} {literal(_END_PARAMETER)}"
