"""Presents the tools of a Responses request as plain functions, which is all that chat templates know.

A tool in a namespace becomes `NAMESPACE.NAME`. A custom tool becomes a function with one string, `input`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from core.errors import RequestError
from core.server.protocols.responses.body import (
    AllowedTools,
    CustomTool,
    FunctionTool,
    InputGrammar,
    NamespaceTool,
    ResponsesBody,
)
from core.server.protocols.translation import Json, function_tool


class Declared(NamedTuple):
    """A tool, with the namespace that it was declared in."""

    tool: FunctionTool | CustomTool
    namespace: NamespaceTool | None = None

    @property
    def function_name(self) -> str:
        return function_name(self.tool.name, self.namespace.name if self.namespace else None)

    @property
    def is_custom(self) -> bool:
        return isinstance(self.tool, CustomTool)


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def declared_tools(body: ResponsesBody) -> Iterator[Declared]:
    for tool in body.tools:
        if isinstance(tool, NamespaceTool):
            yield from (Declared(each, tool) for each in tool.tools)
        else:
            yield Declared(tool)


def tool_fields(body: ResponsesBody) -> Json:
    """Return the `tools` and `tool_choice` of the chat request."""
    tools, choice = list(declared_tools(body)), body.tool_choice
    mode: str | Json
    if isinstance(choice, AllowedTools):
        allowed = {function_name(each.name, each.namespace) for each in choice.tools}
        if unknown := allowed - {each.function_name for each in tools}:
            raise RequestError(f"tool_choice names {min(unknown)!r}, which is not among the tools", "tool_choice")
        tools, mode = [each for each in tools if each.function_name in allowed], choice.mode
    elif isinstance(choice, str):
        mode = choice
    else:
        mode = {"function": {"name": function_name(choice.name, choice.namespace)}}
    # Only a namespace's first tool has its description, or a small request could make a huge prompt.
    firsts = [index == 0 or each.namespace is not tools[index - 1].namespace for index, each in enumerate(tools)]
    return {"tools": list(map(_as_function, tools, firsts)), "tool_choice": mode}


def custom_input(arguments: str) -> str:
    """Return the text for a custom tool, from the arguments of a complete call to its function."""
    match list(msgspec.json.decode(arguments, type=dict).values()):
        case [str(text)]:  # A model that is not constrained may give the one argument another name.
            return text
    return arguments


def _as_function(declared: Declared, introduces_namespace: bool) -> Json:
    tool, namespace = declared
    notes = [namespace.description if namespace and introduces_namespace else None, tool.description]
    if isinstance(tool, FunctionTool):
        parameters, strict = tool.parameters, tool.strict
    else:
        text, strict = {"type": "string"}, None
        if isinstance(grammar := tool.format, InputGrammar) and grammar.syntax == "regex":
            text["pattern"], strict = f"^(?:{grammar.definition})$", True
        elif isinstance(grammar, InputGrammar):
            notes.append(f"The input must follow this Lark grammar:\n{grammar.definition}")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(declared.function_name, "\n\n".join(filter(None, notes)) or None, parameters, strict)
