"""MiniMax-M3's tool-call format, in which objects and arrays are nested elements.

A string is raw text, so only the function's schema tells the string "3" from the number 3, or an empty string from an
empty array. An element may also hold JSON, which grammars use where they cannot enforce a schema on elements.
"""

import json
from collections.abc import Mapping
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
    literal,
    to_json,
)
from core.api.chat.schemas import ALL_TYPES, is_unquoted, item_schema, property_schema, typed, types_of
from core_minimax_m3.chat.grammar import Grammar
from core_minimax_m3.chat.tags import ITEM, NAMESPACE, invoke, tag

_EMPTY: Mapping[str, Any] = {"string": "", "array": [], "object": {}, "null": None}
"""What an empty element means: the value of the first of these types that its schema allows."""


class Calls(ToolCallFormat):
    """MiniMax-M3's tool-call format (`minimax-m3`)."""

    opening, closing = tag("tool_call"), tag("/tool_call")
    padding = "\n"

    def write_call(self, call: Call) -> str:
        return f"\n{invoke(call.name)}{_written(json.loads(call.arguments))}{tag('/invoke')}"

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.expect(NAMESPACE, "<invoke", 'name="')
        yield CallStart(name := (yield from reader.name()))
        yield from reader.expect('"', ">")
        yield from reader.skip_space()
        parser = _Parser(reader, schemas[name])
        if (yield from reader.peek("{")):
            yield from reader.json(CallDelta)
            end = yield from parser.next_tag()
        else:
            end = yield from parser.children((yield from parser.next_tag()), schemas[name], is_array=False)
        if end != "/invoke":
            raise MalformedError(f"expected </invoke>, not <{end}>")

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        arguments = Grammar(schema, lenient, rules).arguments()
        return " ".join([literal(f"\n{invoke(name)}"), arguments, literal(tag("/invoke"))])


def _written(value: Any) -> str:
    """Return the contents of a value's element. As in the model's template, a null property is left out."""
    if isinstance(value, dict):
        children = [(key, each) for key, each in value.items() if each is not None]
    elif isinstance(value, list):
        children = [(ITEM, each) for each in value]
    else:
        return "" if value is None else value if isinstance(value, str) else to_json(value)
    return "".join(tag(name) + _written(each) + tag(f"/{name}") for name, each in children)


class _Parser:
    """Turns the elements of one call into JSON as they arrive. `root` is the function's schema."""

    def __init__(self, reader: Reader, root: Mapping[str, Any]) -> None:
        self._reader, self._root = reader, root

    def next_tag(self) -> Reading[str]:
        """Consume a tag, after any whitespace, and return what is between its brackets."""
        yield from self._reader.expect(NAMESPACE, "<")
        name = yield from self._reader.take(r"[^<>\n]")
        yield from self._reader.expect(">")
        return name

    def children(self, name: str, schema: Any, is_array: bool) -> Reading[str]:
        """Parse an object or an array whose first tag, `name`, has been read. Return the tag that closes it."""
        yield CallDelta("[" if is_array else "{")
        count = 0
        while not name.startswith("/"):
            yield CallDelta(", " * (count > 0) + ("" if is_array else f"{to_json(name)}: "))
            own = item_schema(schema, count, self._root) if is_array else property_schema(schema, name, self._root)
            end = yield from self._value(own, is_array)
            # No grammar can make a name that the model chose close with the same name, so nesting decides there.
            if end != f"/{name}" and (isinstance(own, dict) or not end.startswith("/")):
                raise MalformedError(f"expected </{name}>, not <{end}>")
            name, count = (yield from self.next_tag()), count + 1
        yield CallDelta("]" if is_array else "}")
        return name

    def _value(self, schema: Any, is_item: bool) -> Reading[str]:
        """Parse an element's contents, and return the tag that closes it."""
        types = types_of(schema, self._root)
        if (yield from self._is_raw_string(schema, types)):
            yield CallDelta('"')
            yield from self._reader.stream([NAMESPACE], lambda piece: CallDelta(to_json(piece)[1:-1]))
            yield CallDelta('"')
            return (yield from self.next_tag())
        text = yield from self._reader.until(NAMESPACE)
        self._reader.position -= len(NAMESPACE)
        if (name := (yield from self.next_tag())).startswith("/"):
            yield CallDelta(to_json(_leaf(text, types, is_item)))
            return name
        if text.strip():
            raise MalformedError(f"text precedes <{name}>")
        return (yield from self.children(name, schema, "array" in types and (name == ITEM or "object" not in types)))

    def _is_raw_string(self, schema: Any, types: frozenset[str]) -> Reading[bool]:
        """Return whether the contents that follow can only be a string without quotes, which can then be streamed."""
        if types - {"null"} != {"string"} or (not is_unquoted(schema) and (yield from self._reader.peek('"'))):
            return False
        return "null" not in types or not (yield from self._reader.peek(f"null{NAMESPACE}"))


def _leaf(text: str, types: frozenset[str], is_item: bool) -> Any:
    """Return the value of an element that has no children."""
    if text.strip() or (text and "string" in types):
        return typed(text, types)
    if is_item and types == ALL_TYPES:
        return None  # This is how the template writes a null in an array.
    return next((value for kind, value in _EMPTY.items() if kind in types), None)
