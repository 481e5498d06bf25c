"""Converts a request's messages to the form that the chat template takes.

Tools, tool calls and tool results that the template cannot render are written into the messages' text.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, groupby, takewhile
from typing import Any

from msgspec import structs

from core.api.chat import Call, ToolCallFormat, to_json
from core.chat.conversation import INVALID_JSON, ContentPart, Function, Message, PastFunction, arguments_object
from core.chat.dialect import Dialect
from core.errors import RequestError

_EXAMPLE = Call("function_name", '{"argument_name": "value"}')


def for_template(messages: Sequence[Message], functions: Sequence[Function], dialect: Dialect) -> list[dict[str, Any]]:
    """Return the messages as dicts for the chat template, adapted to what its `dialect` supports."""
    messages = _with_results_in_order(_with_system_merged(messages, dialect))
    if dialect.calls_need_null_content and any(each.tool_calls and each.text.strip() for each in messages):
        dialect = replace(dialect, arguments_as=None)
    if dialect.one_round_only and sum(bool(each.tool_calls) for each in messages) > 1:
        dialect = replace(dialect, arguments_as=None)
    if (tool_format := dialect.tool_format) and dialect.arguments_as is not None:
        messages = _with_template_ids(messages if tool_format.parallel else _one_call_a_turn(messages), tool_format)
    turns: list[list[dict[str, Any]]] = []
    previous = None
    for message in messages:
        entry = dialect.reasoning_format.for_template(_entry(message, dialect))
        # Some templates require alternating roles, so merge tool results into the adjacent user turn.
        if previous and entry["role"] == turns[-1][0]["role"] == "user" and "tool" in (previous.role, message.role):
            turns[-1].append(entry)
        else:
            turns.append([entry])
        previous = message
    entries = [turn[0] | {"content": _joined(*(each["content"] for each in turn))} for turn in turns]
    if functions and tool_format and not dialect.prints_tools:
        description = _describe(functions, tool_format)
        if entries[0]["role"] == "system":
            entries[0]["content"] = "\n\n".join(filter(None, [entries[0]["content"], description]))
        elif dialect.takes_system:
            entries.insert(0, {"role": "system", "content": description})
        else:
            entries[0]["content"] = _joined(f"{description}\n", entries[0]["content"])
    return entries


def _joined(*contents: Any) -> Any:
    """Join contents, each a text or a list of parts. Texts are joined by newlines, up to the first list."""
    if len(contents) == 1:
        return contents[0]
    texts = list(takewhile(lambda each: isinstance(each, str), contents))
    if len(texts) == len(contents):
        return "\n".join(texts)
    contents = ("\n".join(texts), *contents[len(texts) :]) if texts else contents
    lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return [part for parts in lists for part in parts]


def _with_system_merged(messages: Sequence[Message], dialect: Dialect) -> Sequence[Message]:
    """Merge the system messages into a single first one, if the template would refuse or drop any of them.

    If the template takes none at all, their text opens the first user message.
    """
    system, others = [each for each in messages if each.is_system], [each for each in messages if not each.is_system]
    has_later = not all(each.is_system for each in messages[: len(system)])
    is_shown = dialect.takes_later_system if has_later else dialect.takes_several_system or len(system) == 1
    if not system or (dialect.takes_system and is_shown):
        return messages
    text = "\n\n".join(filter(None, (each.text for each in system)))
    if dialect.takes_system:
        return [Message("system", text), *others]
    if not others or others[0].role != "user":
        return [Message("user", text), *others]
    given = others[0].content
    parts = given if isinstance(given, list) else [ContentPart("text", given)]
    return [structs.replace(others[0], content=[ContentPart("text", f"{text}\n"), *parts]), *others[1:]]


def _with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Sort tool results into the order of their calls. Templates omit call ids, so only position links the two."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            ordered += run
            continue
        if not (calls := ordered[-1].tool_calls if ordered else None):
            raise RequestError("a tool message must follow an assistant message that has tool_calls", "messages")
        positions = {call.id: position for position, call in enumerate(calls)}
        ordered += sorted(run, key=lambda result: positions.get(result.tool_call_id, len(positions)))
    return ordered


def _with_template_ids(messages: Sequence[Message], tool_format: ToolCallFormat) -> list[Message]:
    """Replace the ids of calls and results, if the format prescribes them. Kimi's, for example, hold the name."""
    renamed: list[Message] = []
    numbers = count()
    # The client's id and the new one by a call's position, and the positions by the client's id.
    unanswered: OrderedDict[int, tuple[str | None, str | None]] = OrderedDict()
    positions: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for message in messages:
        if past := message.tool_calls:
            ids = [tool_format.call_id(each.function.name, next(numbers)) or each.id for each in past]
            unanswered = OrderedDict(enumerate(zip((each.id for each in past), ids, strict=True)))
            positions.clear()
            for position, each in enumerate(past):
                positions[each.id].append(position)
            calls = [structs.replace(each, id=new) for each, new in zip(past, ids, strict=True)]
            message = structs.replace(message, tool_calls=calls)
        elif message.role == "tool" and unanswered:
            old, new = unanswered.pop(next(iter(positions[message.tool_call_id] or unanswered)))
            positions[old].popleft()
            message = message if new == old else structs.replace(message, tool_call_id=new)
        renamed.append(message)
    return renamed


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Split a message with several tool calls into one turn for each call, followed by its result.

    A model may make several calls at once even though its template accepts only one per turn.
    """
    turns: list[Message] = []
    rest = deque(messages)
    while rest:
        if not (message := rest.popleft()).tool_calls:
            turns.append(message)
        for position, call in enumerate(message.tool_calls or ()):
            turns.append(structs.replace(Message("assistant") if position else message, tool_calls=[call]))
            if rest and rest[0].role == "tool" and rest[0].tool_call_id in (call.id, None):
                turns.append(rest.popleft())
    return turns


def _entry(message: Message, dialect: Dialect) -> dict[str, Any]:
    if message.role == "tool" and dialect.arguments_as is None:
        return {"role": "user", "content": f"<tool_response>\n{message.text}\n</tool_response>"}
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.thought,
    }
    role = "system" if message.is_system else message.role
    entry: dict[str, Any] = {"role": role, "content": message.template_content}
    entry |= {key: value for key, value in optional.items() if value}
    if not (past := message.tool_calls):
        return entry
    if dialect.arguments_as is None:
        if dialect.tool_format is None:
            raise RequestError("neither the chat template nor any installed format can write tool calls", "messages")
        calls = [Call(each.function.name, _json_arguments(each.function)) for each in past]
        return entry | {"content": "\n".join(filter(None, [message.text, dialect.tool_format.write(calls)]))}
    convert = str if dialect.arguments_as is str else arguments_object
    functions = [{"name": each.function.name, "arguments": convert(each.function.text)} for each in past]
    pairs = zip(past, functions, strict=True)
    entry["tool_calls"] = [{"id": each.id, "type": "function", "function": own} for each, own in pairs]
    return entry | {"content": None} if dialect.calls_need_null_content else entry


def _json_arguments(function: PastFunction) -> str:
    """Return a call's arguments as a JSON object, with the model's own spacing if they already are one."""
    arguments = arguments_object(function.text)
    return function.text if arguments and INVALID_JSON not in arguments else to_json(arguments)


def _describe(functions: Sequence[Function], tool_format: ToolCallFormat) -> str:
    """Write the system prompt text that lists the tools and shows how to call them."""
    sections = ["## Tools\nThese functions are available to you."]
    for function in functions:
        description = f"Description: {function.description}\n\n" if function.description else ""
        sections.append(f"### {function.name}\n{description}Parameters: {to_json(function.parameters or {})}")
    sections.append(f"To call a function, write exactly this form:\n{tool_format.write([_EXAMPLE])}")
    if tool_format.parallel:
        sections.append(f"To call several at once:\n{tool_format.write([_EXAMPLE] * 2)}")
    sections.append("The arguments must fit the function's parameters. If no function is needed, answer as usual.")
    return "\n\n".join(sections)
