"""The tool-call formats with an XML-like element for each argument: DeepSeek V3.2, Qwen3-Coder, GLM and MiniMax-M2.

An element holds a string as raw text, and any other value as JSON.
"""

# ruff: noqa: RUF001  (DeepSeek's markers are written with full-width bars.)

import json
from abc import abstractmethod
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
    either,
    from_json,
    literal,
    to_json,
)
from core.api.chat.schemas import (
    is_a_list_of_properties,
    is_unquoted,
    property_schema,
    python_constants,
    typed,
    types_of,
)


class _Elements(ToolCallFormat):
    """A format in which a call is a head with the name, an element for each argument, and a tail.

    The elements may be replaced by one JSON object. Grammars use that for a schema that is not a list of properties.
    """

    _head: tuple[str, str]
    """The text before and the text after the function's name."""
    _key: tuple[str, str]
    """The text before and the text after an argument's name."""
    _value_end: str
    _tail: str
    _has_python_constants = False
    """Whether templates may write a boolean or null as Python does, so that the grammar must allow it."""

    def _element_start(self, key: str, is_string: bool) -> str:
        return key.join(self._key)

    def write_call(self, call: Call) -> str:
        elements = [
            self._element_start(key, isinstance(value, str)) + (value if isinstance(value, str) else to_json(value))
            for key, value in json.loads(call.arguments).items()
        ]
        return call.name.join(self._head) + "".join(each + self._value_end for each in elements) + self._tail

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.expect(*self._head[0].split())
        yield CallStart(name := (yield from reader.name()))
        yield from reader.expect(*self._head[1])
        yield from reader.skip_space()
        if (yield from reader.peek("{")):
            yield from reader.json(CallDelta)
            yield from self._read_tail(reader)
            return
        before_key = "{"
        while (yield from reader.peek(self._key[0].split()[0])):
            yield from reader.expect(*self._key[0].split())
            key = yield from reader.take(self._key_characters)
            yield CallDelta(f"{before_key}{to_json(key)}: ")
            yield from self._read_value(reader, property_schema(schemas[name], key), schemas[name])
            yield from reader.skip_space()
            before_key = ", "
        yield from self._read_tail(reader)
        yield CallDelta("{}" if before_key == "{" else "}")

    @property
    def _key_characters(self) -> str:
        return rf"[^\n{self._key[1][0]}]"

    def _read_tail(self, reader: Reader) -> Reading[None]:
        yield from reader.expect(self._tail.strip())

    @abstractmethod
    def _read_value(self, reader: Reader, schema: Any, root: Mapping[str, Any]) -> Reading[None]:
        """Parse an element from the end of its key, and yield its value as JSON."""

    def _stream_string(self, reader: Reader) -> Reading[None]:
        yield CallDelta('"')
        ends = self._value_end, self._value_end.strip()
        yield from reader.expect((yield from reader.stream(ends, _escaped)).strip() or self._value_end)
        yield CallDelta('"')

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        if is_a_list_of_properties(schema):
            definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
            body = " ".join(
                f"({self._element_rule(key, own, definitions, lenient, rules)})"
                + "?" * (key not in schema.get("required", []))
                for key, own in schema["properties"].items()
            )
        else:
            body = literal("\n") + " " + rules.json(schema, lenient)
        return f"{literal(name.join(self._head))} {body} {self._tail_rule()}"

    def _tail_rule(self) -> str:
        return literal(self._tail)

    def _element_rule(
        self, key: str, schema: dict[str, Any], definitions: dict[str, Any], lenient: bool, rules: Rules
    ) -> str:
        start, end = literal(self._element_start(key, True)), self._value_end
        if not self._is_raw(schema):
            constants = python_constants(schema) if self._has_python_constants else []
            value = either(rules.json(schema | definitions, lenient), *map(literal, constants))
            return f"{literal(self._element_start(key, False))} {value} {literal(end)}"
        if "enum" in schema:
            return f"{start} {either(*(literal(each + end) for each in schema['enum']))}"
        text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        return f"{start} {rules.through(end, rules.without(text, f'(/(?s:.*)/ {literal(end.strip())} /(?s:.*)/)'))}"

    def _is_raw(self, schema: dict[str, Any]) -> bool:
        """Whether the grammar has the model write this argument as raw text, rather than as JSON."""
        return is_unquoted(schema)


def _escaped(piece: str) -> CallDelta:
    return CallDelta(to_json(piece)[1:-1])


class DeepSeekV32(_Elements):
    """DeepSeek V3.2's tool-call format (`deepseekv32`), called DSML. Each element says whether it holds a string."""

    opening, closing = "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"
    padding = "\n"
    _head = '\n<｜DSML｜invoke name="', '">'
    _key = '\n<｜DSML｜parameter name="', '" string="'
    _value_end = "</｜DSML｜parameter>"
    _tail = "\n</｜DSML｜invoke>"

    def _element_start(self, key: str, is_string: bool) -> str:
        return f'{key.join(self._key)}{to_json(is_string)}">'

    def write_call(self, call: Call) -> str:
        if json.loads(call.arguments):
            return super().write_call(call)
        return f"{call.name.join(self._head)}\n{self._tail}"

    def _read_value(self, reader: Reader, schema: Any, root: Mapping[str, Any]) -> Reading[None]:
        yield from reader.expect(*self._key[1].split())
        is_string = from_json((yield from reader.take("[a-z]")), bool)
        yield from reader.expect('"', ">")
        if is_string:
            yield from self._stream_string(reader)
        else:
            yield CallDelta(to_json(from_json((yield from reader.until(self._value_end)))))

    def _tail_rule(self) -> str:
        return either(literal(self._tail), literal(f"\n{self._tail}"))

    def _is_raw(self, schema: dict[str, Any]) -> bool:
        return is_unquoted(schema) and types_of(schema, {}) == {"string"}


class DeepSeekV4(DeepSeekV32):
    """DeepSeek-V4's tool-call format (`deepseekv4`): V3.2's DSML, with another name for the block."""

    opening, closing = "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"


class _TypedBySchema(_Elements):
    """A format whose elements do not say whether they hold a string, so that the function's schema must."""

    def _read_value(self, reader: Reader, schema: Any, root: Mapping[str, Any]) -> Reading[None]:
        yield from reader.expect(*self._key[1].replace("><", "> <").split())
        if self._key[1].endswith("\n"):
            yield from reader.accept("\n")
        types = types_of(schema, root)
        if not is_unquoted(schema) and (yield from reader.peek('"')):
            is_string = False  # It may be the JSON string that a grammar enforces.
        elif types == {"string", "null"}:
            is_string = not ((yield from reader.peek("null")) or (yield from reader.peek("None")))
        else:
            is_string = types == {"string"}
        if is_string:
            yield from self._stream_string(reader)
        else:
            text = yield from reader.until(self._value_end, self._value_end.strip())
            yield CallDelta(to_json(typed(text, types)))


class Qwen3Coder(_TypedBySchema):
    """The tool-call format of Qwen3-Coder, Qwen3.5 and Nemotron 3 (`qwen3_coder`). Values have lines of their own."""

    opening, closing = "<tool_call>", "</tool_call>"
    separator = f"\n{closing}\n{opening}"
    padding = "\n"
    _head = "\n<function=", ">"
    _key = "\n<parameter=", ">\n"
    _value_end = "\n</parameter>"
    _tail = "\n</function>"
    _has_python_constants = True


class MiniMaxM2(_TypedBySchema):
    """MiniMax-M2's tool-call format (`minimax-m2`)."""

    opening, closing = "<minimax:tool_call>", "</minimax:tool_call>"
    padding = "\n"
    _head = '\n<invoke name="', '">'
    _key = '\n<parameter name="', '">'
    _value_end = "</parameter>"
    _tail = "\n</invoke>"


class Atem(_TypedBySchema):
    """The body of a message in which Muse calls a function."""

    opening, closing = "<atem:function_calls>", "</atem:function_calls>"
    padding = "\n"
    _head = '\n<atem:invoke name="', '">'
    _key = '\n<atem:parameter name="', '">'
    _value_end = "</atem:parameter>"
    _tail = "\n</atem:invoke>"


class Glm47(_TypedBySchema):
    """The tool-call format of GLM-4.7 and later (`glm47`): the bare name, then pairs of key and value elements."""

    opening, closing = "<tool_call>", "</tool_call>"
    separator = closing + opening
    inner_markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    _head = "", ""
    _key = "<arg_key>", "</arg_key><arg_value>"
    _value_end = "</arg_value>"
    _tail = ""

    def _read_tail(self, reader: Reader) -> Reading[None]:
        # A call has no end marker of its own, so without the block's it may have been cut off between two arguments.
        yield from reader.skip_space()
        if not (yield from reader.peek(self.closing)):
            raise MalformedError(f"expected {self.closing!r}")


class Glm(Glm47):
    """The tool-call format of GLM-4.5 and 4.6 (`glm`): like GLM-4.7's, but with each element on a new line."""

    separator = f"\n{Glm47.closing}\n{Glm47.opening}"
    padding = "\n"
    _key = "\n<arg_key>", "</arg_key>\n<arg_value>"
