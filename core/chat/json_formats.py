"""The formats whose arguments are one JSON object."""

# ruff: noqa: RUF001  (DeepSeek's markers are written with full-width bars.)

import re
from abc import abstractmethod

import msgspec

from core.chat.conversation import Call, Function, to_json
from core.chat.tool_format import ToolFormat, decode, expect, read_object
from core.grammar.lark import Rules, literal

_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class _Framed(ToolFormat):
    @abstractmethod
    def _frame(self, name: str) -> tuple[str, str]:
        """What goes before a call's arguments, and what goes after."""

    def write_call(self, call: Call) -> str:
        return call.arguments.join(self._frame(call.name))

    def call_rule(self, function: Function, rules: Rules) -> str:
        before, after = map(literal, self._frame(function.name))
        return f"{before} {rules.json(function.schema(), lenient=not function.strict)} {after}"


class DeepSeekV31(_Framed):
    opening, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    inner_markers = _CALL_BEGIN, _SEPARATOR, _CALL_END
    _head = re.compile(rf"{_CALL_BEGIN}\s*([^\s<]+)\s*{_SEPARATOR}\s*")
    _tail = re.compile(rf"\s*{_CALL_END}")

    def _frame(self, name: str) -> tuple[str, str]:
        return _CALL_BEGIN + name + _SEPARATOR, _CALL_END

    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        head = expect(self._head, text, start)
        arguments, end = read_object(text, head.end())
        return Call(head[1], arguments), expect(self._tail, text, end).end()


class DeepSeekV3(DeepSeekV31):
    separator = "\n"
    _head = re.compile(rf"{_CALL_BEGIN}function{_SEPARATOR}([^\s`]+)\s*```(?:json)?\s*")
    _tail = re.compile(rf"\s*```\s*{_CALL_END}")

    def _frame(self, name: str) -> tuple[str, str]:
        return f"{_CALL_BEGIN}function{_SEPARATOR}{name}\n```json\n", f"\n```{_CALL_END}"


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    """Models of either family use either key. One that has other keys would lose them, so it is no call."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    type: str = "function"


class _Enveloped(_Framed):
    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        whole, end = read_object(text, start)
        envelope = decode(whole, _Envelope)
        arguments = bytes(envelope.arguments or envelope.parameters or b"{}").decode()
        if arguments.startswith('"'):
            arguments = decode(arguments, str)  # As OpenAI's API has them.
        decode(arguments, dict)
        return Call(envelope.name, arguments), end


class Qwen(_Enveloped):
    """Also known as Hermes. Each call is a block of its own."""

    opening, closing = "<tool_call>", "</tool_call>"
    separator = f"{closing}\n{opening}"

    def _frame(self, name: str) -> tuple[str, str]:
        return f'\n{{"name": {to_json(name)}, "arguments": ', "}\n"


class Llama3(_Enveloped):
    opening, closing = "<|python_tag|>", ""
    separator = "; "
    bare = True
    parallel = False  # Its template takes one call a turn, so more are read but never asked for.
    _tail = re.compile(r"\s*;?")

    def _frame(self, name: str) -> tuple[str, str]:
        return f'{{"name": {to_json(name)}, "parameters": ', "}"

    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        call, end = super().read_call(text, start)
        return call, expect(self._tail, text, end).end()
