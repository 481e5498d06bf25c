"""Detects a model's tool-call and reasoning formats.

Detection renders small test conversations with the chat template, and inspects the prompts.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from core.api import ChatFormat
from core.api.chat import Call, Probe, ReasoningFormat, ToolCallFormat
from core.chat.formats import load_formats
from core.chat.names import AUTO, NONE
from core.chat.reasoning import Thinking
from core.chat.reply import Parsed, ReplyParser
from core.errors import RequestError, UsageError


class Render(Protocol):
    """A function that renders messages, tools and template variables to a prompt, or raises `RequestError`."""

    def __call__(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        /,
    ) -> str: ...


ArgumentType = type[Any]
"""`str` or `dict`: the type in which a template takes the arguments of earlier tool calls."""

# The format for a model whose template writes no calls. Most models can follow this one.
_FALLBACK = "qwen"

_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "."}
_RULE, _OTHER_RULE = ({"role": "system", "content": f"Rule number {number}."} for number in (1, 2))
_CALL, _OTHER_CALL = Call("probe", '{"key": "value"}'), Call("probe", '{"key": "other"}')
_DESCRIPTION = "It shows that tools are printed."
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": _DESCRIPTION, "parameters": _SCHEMA}}
_BARE_TOOL = {"type": "function", "function": {"name": _CALL.name}}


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
    takes_several_system: bool = True
    """Whether the template shows every system message, if the conversation opens with several."""
    takes_later_system: bool = True
    """Whether the template also shows a system message that follows other messages."""
    needs_full_tools: bool = False
    """Whether the template fails on a function that has no description or no parameters."""
    calls_need_null_content: bool = False
    """Whether the template writes a message's calls only if its content is null, as DeepSeek-V3's first one does."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The markers that parsers and grammars look for, which must survive detokenizing."""
        return *self.reasoning_format.markers, *(self.tool_format.markers if self.tool_format else ())


class _Match(NamedTuple):
    """A tool-call format in which the template writes calls."""

    closeness: tuple[int, bool]
    name: str
    tool_format: ToolCallFormat
    arguments_as: ArgumentType | None

    @property
    def is_exact(self) -> bool:
        """Whether the template writes the same text as the format, whitespace aside."""
        return self.closeness[0] > 0


def find_dialect(render: Render, declared: Sequence[ChatFormat], tool_parser: str, reasoning_parser: str) -> Dialect:
    """Work out a chat template's `Dialect` among the declared formats, detecting whichever parsers are `auto`."""
    probe = partial(_probe, render)
    formats, tool_parser = load_formats(declared, "tool_call", ToolCallFormat, tool_parser)  # type: ignore[type-abstract]
    reasoners, reasoner = load_formats(declared, "reasoning", ReasoningFormat, reasoning_parser)
    for name, installed in ((tool_parser, formats), (reasoner, reasoners)):
        if name not in (AUTO, NONE, *installed):
            raise UsageError(f"no installed chat format is called {name}")
    with_null = partial(_without_content, probe, 1)
    needs_null = _unknown_format_takes(probe) is None and _unknown_format_takes(with_null) is not None
    probe_calls: Probe = with_null if needs_null else probe
    matches = _matches(probe_calls, formats, rounds=1)
    if needs_null and not any(each.is_exact for each in matches):
        # DeepSeek's close a block only after its second call. That shows the format, but core must write the calls.
        in_pairs = _matches(partial(_without_content, probe, 2), formats, rounds=1)
        matches = [each._replace(arguments_as=None) for each in in_pairs or matches]
    if reasoner == AUTO:
        detected = matches[0].name if matches else NONE
        reasoner = next((name for name, each in reasoners.items() if each.detect(probe, detected)), NONE)

    tool_format: ToolCallFormat | None
    arguments_as: ArgumentType | None
    is_named = tool_parser in formats
    if match := next((each for each in matches if each.name == tool_parser or not is_named), None):
        name, tool_format, arguments_as = match.name, match.tool_format, match.arguments_as
        one_round_only = not _matches(probe_calls, {name: tool_format}, rounds=2)
    else:
        arguments_as, one_round_only = None if is_named else _unknown_format_takes(probe_calls), False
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
        takes_system=_shows_system(probe, _RULE, _QUESTION),
        takes_several_system=_shows_system(probe, _RULE, _OTHER_RULE, _QUESTION),
        takes_later_system=_shows_system(probe, _RULE, _QUESTION, _ANSWER, _OTHER_RULE, _QUESTION),
        needs_full_tools=not probe(_QUESTION, tools=[_BARE_TOOL]),
        calls_need_null_content=needs_null,
    )


def _shows_system(probe: Probe, *messages: dict[str, Any]) -> bool:
    """Whether the prompt has the text of each system message. A template that renders nothing gets the benefit."""
    prompt = probe(*messages)
    return all(each["content"] in prompt for each in messages if each["role"] == "system") or not probe(_QUESTION)


def _without_content(probe: Probe, repeats: int, *messages: dict[str, Any], **keywords: Any) -> str:
    """Probe with null content in the messages that make calls, and with each call made `repeats` times."""
    changed = (
        {**each, "content": None, "tool_calls": each["tool_calls"] * repeats} if "tool_calls" in each else each
        for each in messages
    )
    return probe(*changed, **keywords)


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
