"""The `pythonic` tool-call format: a Python list of calls with keyword arguments, such as `[f(x=1), g()]`."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from core.api.chat import (
    Call,
    CallDelta,
    CallStart,
    MalformedError,
    Reader,
    Reading,
    Rules,
    Schemas,
    ToolCallFormat,
    either,
    literal,
    to_json,
)
from core.api.chat.schemas import is_a_list_of_properties, plain_types, python_constants

_CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}  # Python's, and JSON's.
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[\\'"nrt])*'/"""


class Pythonic(ToolCallFormat):
    """The tool-call format of Llama 3.2 and Llama 4 (`pythonic`). Nothing in a call is ever evaluated.

    The keywords may be replaced by `**` and a JSON object. Grammars use that if a schema is not a list of properties.
    """

    opening, closing = "[", "]"
    separator = ", "
    opening_is_reserved = False

    def variants(self) -> Sequence[ToolCallFormat]:
        return [_Delimited(), Pythonic()]

    def write_call(self, call: Call) -> str:
        arguments = ", ".join(f"{key}={_source(value)}" for key, value in json.loads(call.arguments).items())
        return f"{call.name}({arguments})"

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield CallStart((yield from reader.name()))
        yield from reader.expect("(")
        if (yield from reader.accept("**")):
            yield from reader.json(CallDelta)
            yield from reader.expect(")")
        else:
            yield from _items(reader, _keyword, ")", "{}")

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        if is_a_list_of_properties(schema) and all(re.fullmatch(r"[\w.-]+", key) for key in schema["properties"]):
            arguments = _keywords_rule(schema, lenient, rules)
        else:
            arguments = f"{literal('**')} {rules.json(schema, lenient)}"
        return f"{literal(name + '(')} {arguments} {literal(')')}"


class _Delimited(Pythonic):
    """The `pythonic` format as LFM2 writes it, between two special tokens."""

    opening, closing = "<|tool_call_start|>[", "]<|tool_call_end|>"
    opening_is_reserved = True


def _keywords_rule(schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
    """Return the Lark expression for keyword arguments in the schema's order, with commas only between them."""
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    # Going backwards, these match the remaining arguments: if none came before them, and if some did.
    first = later = ""
    for key, own in reversed(schema["properties"].items()):
        values = [rules.json(own | definitions, lenient), *map(literal, python_constants(own))]
        values += [_SINGLE_QUOTED] * ("string" in plain_types(own))
        keyword = rules.define(f"{literal(key + '=')} {either(*values)}")
        is_optional = key not in schema.get("required", [])
        first = rules.define(f"{keyword} {later}" + f" | {first}" * is_optional)
        later = rules.define(f"({literal(', ')} {keyword}){'?' * is_optional} {later}")
    return first


def _source(value: Any) -> str:
    """Write a JSON value as a Python literal, with strings in double quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(key)}: {_source(each)}" for key, each in value.items()) + "}"
    return to_json(value) if isinstance(value, str) else repr(value)


def _items(reader: Reader, item: Callable[[Reader, str], Reading[None]], end: str, brackets: str) -> Reading[None]:
    """Parse comma-separated items through `end`, and yield them as JSON in `brackets`.

    `item` yields the JSON text that it is given before its own, once it has seen that an item does follow.
    """
    before = brackets[0]
    while True:
        yield from reader.skip_space()
        if (yield from reader.accept(end)):
            break
        yield from item(reader, before)
        before = ", "
        yield from reader.skip_space()
        if not (yield from reader.accept(",")):
            yield from reader.expect(end)
            break
    yield CallDelta(brackets if before == brackets[0] else brackets[1])


def _keyword(reader: Reader, before: str) -> Reading[None]:
    if not (key := (yield from reader.name())):
        raise MalformedError("expected a keyword argument")
    yield from reader.expect("=")
    yield from _value(reader, f"{before}{to_json(key)}: ")


def _pair(reader: Reader, before: str) -> Reading[None]:
    yield from _value(reader, before)
    yield from reader.expect(":")
    yield from _value(reader, ": ")


def _value(reader: Reader, before: str) -> Reading[None]:
    """Parse a Python literal, and yield it as JSON."""
    yield CallDelta(before)
    yield from reader.skip_space()
    for start, item, end, brackets in (("[", _value, "]", "[]"), ("(", _value, ")", "[]"), ("{", _pair, "}", "{}")):
        if (yield from reader.accept(start)):
            yield from _items(reader, item, end, brackets)
            return
    for quote in ('"""', "'''", '"', "'"):
        if (yield from reader.accept(quote)):
            yield from _string(reader, quote)
            return
    word = yield from reader.take(r"[\w.+-]")
    yield CallDelta(_CONSTANTS.get(word) or _number(word))


def _number(word: str) -> str:
    try:
        return json.dumps(int(word) if word.lstrip("+-").isdigit() else float(word), allow_nan=False)
    except ValueError as error:
        raise MalformedError(f"{word!r} is not a literal") from error


def _string(reader: Reader, quote: str) -> Reading[None]:
    yield CallDelta('"')
    while (yield from reader.stream([quote, "\\"], lambda piece: CallDelta(to_json(piece)[1:-1]))) == "\\":
        reader.position += 1
        yield CallDelta((yield from _escape(reader)))
    yield from reader.expect(quote)
    yield CallDelta('"')


def _escape(reader: Reader) -> Reading[str]:
    """Parse what follows a backslash, and return it as part of a JSON string."""
    letter = yield from _characters(reader, 1)
    if letter.isdigit() or letter == "N":
        raise MalformedError("octal and named escapes are not supported")
    if letter not in _HEX_DIGITS:
        return to_json(_ESCAPES.get(letter, f"\\{letter}"))[1:-1]
    digits = yield from _characters(reader, _HEX_DIGITS[letter])
    if digits.strip("0123456789abcdefABCDEF") or int(digits, 16) > sys.maxunicode:
        raise MalformedError(f"{digits!r} is not a character's code")
    return json.dumps(chr(int(digits, 16)))[1:-1]  # Escaped again, so that JSON joins the halves of a surrogate pair.


def _characters(reader: Reader, count: int) -> Reading[str]:
    for _ in range(count):
        if (yield from reader.at_end()):
            raise MalformedError("the reply ends inside a string")
        reader.position += 1
    return reader.text[reader.position - count : reader.position]
