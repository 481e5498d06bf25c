"""The table of tool-call formats, and the detection of a model's tool-call and reasoning formats.

Detection renders small test conversations with the chat template, and inspects the prompts.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core.chat.conversation import Call
from core.chat.dsml import DeepSeekV32
from core.chat.json_formats import DeepSeekV3, DeepSeekV31, Llama3, Qwen
from core.chat.names import AUTO, NONE, REASONING_ALIASES, TOOL_CALL_ALIASES
from core.chat.reasoning import END_THINK, THINK
from core.chat.tool_format import ToolFormat
from core.errors import RequestError

Render = Callable[[Sequence[Mapping[str, Any]], Sequence[Any] | None, Mapping[str, Any]], str]
"""A function that renders messages, tools and template variables to a prompt, or raises `RequestError`."""

TOOL_FORMATS: dict[str, ToolFormat] = {
    "deepseekv3": DeepSeekV3(),
    "deepseekv31": DeepSeekV31(),
    "deepseekv32": DeepSeekV32(),
    "qwen": Qwen(),
    "llama3": Llama3(),
}
"""Every tool-call format, by its `--tool-call-parser` name. `names.TOOL_CALL_PARSERS` must list the same names."""
# The format for a model that has none of its own, or an unsupported one. Most models can follow this one.
_FALLBACK = "qwen"

_QUESTION = {"role": "user", "content": "?"}
_CALL = Call("probe", '{"key": "value"}')
_DESCRIPTION = "It shows that tools are printed."
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": _DESCRIPTION, "parameters": _SCHEMA}}


@dataclass(frozen=True, slots=True)
class Dialect:
    """A model's tool-call and reasoning parsers, and how far its chat template supports tools."""

    tool_call_parser: str
    reasoning_parser: str
    arguments_as: type[str] | type[dict[str, Any]] | None
    """The type, `str` or `dict`, in which the template takes the arguments of earlier tool calls.

    None if the template cannot write calls in the parser's format.
    """
    prints_tools: bool
    """Whether the template lists the tools itself. If not, they are described in the system message."""
    one_round_only: bool = False
    """Whether the template writes only the first round of tool calls correctly, as DeepSeek-R1's does."""

    @property
    def tool_format(self) -> ToolFormat:
        return TOOL_FORMATS.get(self.tool_call_parser, TOOL_FORMATS[_FALLBACK])


def find_dialect(render: Render, tool_call_parser: str, reasoning_parser: str) -> Dialect:
    """Work out a chat template's `Dialect`, detecting whichever parsers are set to `auto`."""

    def probe(*messages: Mapping[str, Any], tools: Sequence[Any] | None = None, **variables: Any) -> str:
        try:
            return render(messages, tools, variables)
        except RequestError:
            return ""

    written = _formats_written(probe, rounds=1)
    tool_parser = TOOL_CALL_ALIASES.get(tool_call_parser, tool_call_parser)
    if tool_parser == AUTO:
        tool_parser = next(iter(written), _FALLBACK)
    arguments_as = written.get(tool_parser) if tool_parser != NONE else next(iter(written.values()), None)
    reasoner = REASONING_ALIASES.get(reasoning_parser, reasoning_parser)
    return Dialect(
        tool_call_parser=tool_parser,
        reasoning_parser=_reasoning_parser(probe) if reasoner == AUTO else reasoner,
        arguments_as=arguments_as,
        # A template that asks for calls in a different format must not be given the tools.
        prints_tools=arguments_as is not None and _DESCRIPTION in probe(_QUESTION, tools=[_TOOL]),
        one_round_only=tool_parser in written and tool_parser not in _formats_written(probe, rounds=2),
    )


def _formats_written(probe: Callable[..., str], rounds: int) -> dict[str, Any]:
    """Find the formats in which the template writes earlier tool calls, each with the argument type that it needs."""
    written = {}
    # If both types work, `str` wins: it keeps the model's own spacing, so the prefix cache still hits.
    for arguments in (json.loads(_CALL.arguments), _CALL.arguments):
        call = {"id": "call00001", "type": "function", "function": {"name": _CALL.name, "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "!", "name": _CALL.name, "tool_call_id": call["id"]}
        prompt = "".join(probe(_QUESTION, *[calling, result] * rounds, tools=[_TOOL]).split())
        for name, tool_format in TOOL_FORMATS.items():
            if prompt.count("".join(tool_format.write([_CALL]).split())) >= rounds:
                written[name] = type(arguments)
    return written


def _reasoning_parser(probe: Callable[..., str]) -> str:
    """Detect the reasoning parser from how the template handles `<think>` tags and the thinking switches."""
    if probe(_QUESTION).rstrip().endswith(THINK):
        return "deepseek-r1"
    if END_THINK in probe(_QUESTION, enable_thinking=False) and END_THINK not in probe(_QUESTION):
        return "qwen3"
    earlier = probe(_QUESTION, {"role": "assistant", "content": f"{THINK}Hmm.{END_THINK}So."}, _QUESTION)
    drops_reasoning = "So." in earlier and "Hmm." not in earlier
    return "deepseek-v3" if drops_reasoning or probe(_QUESTION, thinking=True).rstrip().endswith(THINK) else NONE
