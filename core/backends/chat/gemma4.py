"""Gemma 4's reasoning and tool-call formats (`gemma4`).

Arguments are like JSON, but keys are bare, and a string is raw text between two quote tokens. Any value may also be
plain JSON, which the grammar uses where it cannot enforce a schema on that syntax.
"""

import json
from collections.abc import Mapping
from typing import Any

from core.api.chat import (
    Call,
    CallDelta,
    CallStart,
    MalformedError,
    Probe,
    Reader,
    Reading,
    ReasoningFormat,
    Rules,
    Schemas,
    ToolCallFormat,
    from_json,
    literal,
    to_json,
)
from core.backends.chat.gemma4_grammar import QUOTE, ValueRules, spell


class Gemma4Reasoning(ReasoningFormat):
    """Gemma 4's thought channel, which the template variable `enable_thinking` turns on."""

    opening, closing = "<|channel>thought", "<channel|>"

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        return "<|think|>" in probe({"role": "user", "content": "?"}, enable_thinking=True)


class Gemma4Calls(ToolCallFormat):
    """Gemma 4's tool calls, such as `call:search{count:3,text:<|"|>a<|"|>}`, each in a block of its own."""

    opening, closing = "<|tool_call>", "<tool_call|>"
    separator = closing + opening
    inner_markers = (QUOTE,)
    stop_markers = ("<|tool_response>",)

    def write_call(self, call: Call) -> str:
        return f"call:{call.name}{spell(json.loads(call.arguments))}"

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.expect("call:")
        yield CallStart((yield from reader.name()))
        yield from _read_object(reader)

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        return f"{literal(f'call:{name}')} {ValueRules(schema, lenient, rules).rule(schema)}"


def _read_value(reader: Reader) -> Reading[None]:
    """Parse any value, and yield it as JSON."""
    yield from reader.skip_space()
    if (yield from reader.accept(QUOTE)):
        yield CallDelta('"')
        yield from reader.stream([QUOTE], lambda piece: CallDelta(to_json(piece)[1:-1]))
        yield from reader.expect(QUOTE)
        yield CallDelta('"')
    elif (yield from reader.peek("{")):
        yield from _read_object(reader)
    elif (yield from reader.peek("[")):
        yield from _read_array(reader)
    elif (yield from reader.peek('"')):
        yield from reader.json(CallDelta)
    else:
        word = yield from reader.take(r"[\w.+-]")
        from_json(word := "null" if word == "None" else word)  # Templates write null as Python does.
        yield CallDelta(word)


def _read_array(reader: Reader) -> Reading[None]:
    yield from reader.expect("[")
    yield CallDelta("[")
    yield from reader.skip_space()
    more = not (yield from reader.peek("]"))
    while more:
        yield from _read_value(reader)
        more = yield from _read_comma(reader)
    yield from reader.expect("]")
    yield CallDelta("]")


def _read_object(reader: Reader) -> Reading[None]:
    yield from reader.expect("{")
    yield CallDelta("{")
    yield from reader.skip_space()
    more = not (yield from reader.peek("}")) or (yield from reader.peek("}:"))  # Even a brace can be a bare key.
    while more:
        yield CallDelta(f"{to_json((yield from _read_key(reader)))}: ")
        yield from reader.expect(":")
        yield from _read_value(reader)
        more = yield from _read_comma(reader)
    yield from reader.expect("}")
    yield CallDelta("}")


def _read_key(reader: Reader) -> Reading[str]:
    yield from reader.skip_space()
    if (yield from reader.accept(QUOTE)):
        return (yield from reader.until(QUOTE))
    if (yield from reader.peek('"')):
        return str(from_json((yield from reader.json()), str))
    if not (key := (yield from reader.take(r"[^:<\n]")).rstrip()):
        raise MalformedError("expected a key")
    return key


def _read_comma(reader: Reader) -> Reading[bool]:
    yield from reader.skip_space()
    if found := (yield from reader.accept(",")):
        yield CallDelta(", ")
    return found
