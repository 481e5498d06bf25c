"""Detects a model's tool-call and reasoning formats.

Detection renders small test conversations with the chat template, and inspects the prompts.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from core.api import ChatFormat
from core.api.chat import Call, Probe, ReasoningFormat, ToolCallFormat
from core.chat.formats import load_formats
from core.chat.names import AUTO, NONE
from core.chat.reasoning import Thinking
from core.chat.reply import Parsed, ReplyParser
from core.errors import RequestError, UsageError

Render = Callable[[Sequence[Mapping[str, Any]], Sequence[Any] | None, Mapping[str, Any]], str]
"""A function that renders messages, tools and template variables to a prompt, or raises `RequestError`."""
ArgumentType = type[Any]
"""`str` or `dict`: the type in which a template takes the arguments of earlier tool calls."""

# The format for a model whose template writes no calls. Most models can follow this one.
_FALLBACK = "qwen"

_QUESTION = {"role": "user", "content": "?"}
_CALL, _OTHER_CALL = Call("probe", '{"key": "value"}'), Call("probe", '{"key": "other"}')
_DESCRIPTION = "It shows that tools are printed."
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": _DESCRIPTION, "parameters": _SCHEMA}}


@dataclass(frozen=True, slots=True)
class Dialect:
    """A model's tool-call and reasoning formats, and how far its chat template supports tools."""

    tool_call_parser: str
    reasoning_parser: str
    tool_format: ToolCallFormat | None
    """The format in which calls are parsed, and earlier ones written. None if no suitable one is installed."""
    arguments_as: ArgumentType | None
    """The type, `str` or `dict`, in which the template takes the arguments of earlier tool calls.

    None if the template cannot write calls in the parser's format.
    """
    prints_tools: bool
    """Whether the template lists the tools itself. If not, they are described in the system message."""
    one_round_only: bool = False
    """Whether the template writes only the first round of tool calls correctly, as DeepSeek-R1's does."""
    reasoning_format: ReasoningFormat = field(default_factory=ReasoningFormat)
    takes_system: bool = True
    """Whether the template accepts a system message. If not, as with Gemma 2, tools are described in the user's."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The markers that parsers and grammars look for, which must survive detokenizing."""
        tags = self.reasoning_format
        return tags.opening, tags.closing, *(self.tool_format.markers if self.tool_format else ())


class _Match(NamedTuple):
    """A tool-call format in which the template writes calls."""

    closeness: tuple[int, bool]
    name: str
    tool_format: ToolCallFormat
    arguments_as: ArgumentType


def find_dialect(render: Render, declared: Sequence[ChatFormat], tool_parser: str, reasoning_parser: str) -> Dialect:
    """Work out a chat template's `Dialect` among the declared formats, detecting whichever parsers are `auto`."""
    probe = partial(_probe, render)
    formats, tool_parser = load_formats(declared, "tool_call", ToolCallFormat, tool_parser)  # type: ignore[type-abstract]
    reasoners, reasoner = load_formats(declared, "reasoning", ReasoningFormat, reasoning_parser)
    for name, installed in ((tool_parser, formats), (reasoner, reasoners)):
        if name not in (AUTO, NONE, *installed):
            raise UsageError(f"no installed chat format is called {name}")
    matches = _matches(probe, formats, rounds=1)
    if reasoner == AUTO:
        detected = matches[0].name if matches else NONE
        reasoner = next((name for name, each in reasoners.items() if each.detect(probe, detected)), NONE)

    tool_format: ToolCallFormat | None
    arguments_as: ArgumentType | None
    is_named = tool_parser in formats
    if match := next((each for each in matches if each.name == tool_parser or not is_named), None):
        name, tool_format, arguments_as = match.name, match.tool_format, match.arguments_as
        one_round_only = not _matches(probe, {name: tool_format}, rounds=2)
    else:
        arguments_as, one_round_only = None if is_named else _unknown_format_takes(probe), False
        name = tool_parser if is_named else _FALLBACK if arguments_as is None and _FALLBACK in formats else NONE
        tool_format = formats.get(name)
    return Dialect(
        tool_call_parser=name if tool_parser == AUTO else tool_parser,
        reasoning_parser=reasoner,
        tool_format=tool_format,
        arguments_as=arguments_as,
        # A template that asks for calls in a different format must not be given the tools.
        prints_tools=match is not None and _DESCRIPTION in probe(_QUESTION, tools=[_TOOL]),
        one_round_only=one_round_only,
        reasoning_format=reasoners.get(reasoner, ReasoningFormat()),
        takes_system=bool(probe({"role": "system", "content": "!"}, _QUESTION)) or not probe(_QUESTION),
    )


def _probe(render: Render, *messages: Mapping[str, Any], tools: Sequence[Any] | None = None, **variables: Any) -> str:
    try:
        return render(messages, tools, variables)
    except RequestError:
        return ""


def _round(call: Call, arguments_as: ArgumentType, call_id: str | None = None) -> list[dict[str, Any]]:
    """Return an assistant message that makes this call, and the message with its result."""
    function = {"name": call.name, "arguments": call.arguments if arguments_as is str else json.loads(call.arguments)}
    made = {"id": call_id or "call00000", "type": "function", "function": function}
    result = {"role": "tool", "content": "!", "name": call.name, "tool_call_id": made["id"]}
    return [{"role": "assistant", "content": "", "tool_calls": [made]}, result]


def _matches(probe: Probe, formats: Mapping[str, ToolCallFormat], rounds: int) -> list[_Match]:
    """Find the formats in which the template writes earlier tool calls, the closest first.

    A format that writes the same text, whitespace aside, is closer than one that can only parse it. Among those, the
    longest text wins, because one format may enclose another, and then the one with the same whitespace.
    """
    matches = []
    for name, tool_format in ((name, each) for name, named in formats.items() for each in named.variants()):
        # If both types work, `str` wins: it keeps the model's own spacing, so the prefix cache still hits.
        for arguments_as in (str, dict):
            messages = _round(_CALL, arguments_as, tool_format.call_id(_CALL.name, 0)) * rounds
            prompt, written = probe(_QUESTION, *messages, tools=[_TOOL]), tool_format.write([_CALL])
            if "".join(prompt.split()).count(compact := "".join(written.split())) >= rounds:
                matches.append(_Match((len(compact), written in prompt), name, tool_format, arguments_as))
            elif _count_parsed(prompt, tool_format) >= rounds:
                # The parser may accept arguments that were encoded twice, so here `dict` wins.
                matches.append(_Match((0, arguments_as is dict), name, tool_format, arguments_as))
    return sorted(matches, key=lambda each: each.closeness, reverse=True)


def _count_parsed(prompt: str, tool_format: ToolCallFormat) -> int:
    parser = ReplyParser(Thinking.OFF, ReasoningFormat(), tool_format, {_CALL.name: _SCHEMA})
    calls = Parsed.of(parser.feed(prompt, final=True)).calls
    return sum(json.loads(each.arguments) == json.loads(_CALL.arguments) for each in calls)


def _unknown_format_takes(probe: Probe) -> ArgumentType | None:
    """Return the type of arguments that the template writes into a prompt, or None if it writes no calls."""
    for arguments_as in (dict, str):
        first, second = (probe(_QUESTION, *_round(each, arguments_as), tools=[_TOOL]) for each in (_CALL, _OTHER_CALL))
        if first.count("other") != second.count("other"):
            return arguments_as
    return None
