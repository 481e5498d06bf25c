"""The tool-call formats whose arguments are one JSON object: DeepSeek V3 and V3.1, Qwen (Hermes) and Llama 3."""

# ruff: noqa: RUF001  (DeepSeek's markers are written with full-width bars.)

import re
from abc import abstractmethod

import msgspec

from core.chat.conversation import Call, Function, to_json
from core.chat.tool_format import ToolFormat, decode, expect, read_object
from core.grammar.lark import Rules, literal

_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class _Framed(ToolFormat):
    """A format in which a call is its JSON arguments between a prefix and a suffix."""

    @abstractmethod
    def _frame(self, name: str) -> tuple[str, str]:
        """Return the text before and the text after the arguments of a call to the function `name`."""

    def write_call(self, call: Call) -> str:
        return call.arguments.join(self._frame(call.name))

    def call_rule(self, function: Function, rules: Rules) -> str:
        before, after = map(literal, self._frame(function.name))
        return f"{before} {rules.json(function.schema(), lenient=not function.strict)} {after}"


class DeepSeekV31(_Framed):
    """DeepSeek V3.1's tool-call format (`deepseekv31`): the name and the JSON arguments, between special tokens."""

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
    """DeepSeek V3's tool-call format (`deepseekv3`): like V3.1's, but with the arguments in a Markdown code block."""

    separator = "\n"
    _head = re.compile(rf"{_CALL_BEGIN}function{_SEPARATOR}([^\s`]+)\s*```(?:json)?\s*")
    _tail = re.compile(rf"\s*```\s*{_CALL_END}")

    def _frame(self, name: str) -> tuple[str, str]:
        return f"{_CALL_BEGIN}function{_SEPARATOR}{name}\n```json\n", f"\n```{_CALL_END}"


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    """A tool call written as one JSON object.

    Qwen and Llama models both use either `arguments` or `parameters`. An object with any other key is not treated as a
    call, because that key would be lost.
    """

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    type: str = "function"


class _Enveloped(_Framed):
    """A format in which a call is one JSON object that holds both the name and the arguments."""

    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        whole, end = read_object(text, start)
        envelope = decode(whole, _Envelope)
        arguments = bytes(envelope.arguments or envelope.parameters or b"{}").decode()
        if arguments.startswith('"'):
            arguments = decode(arguments, str)  # The arguments are a JSON string, as in OpenAI's API.
        decode(arguments, dict)
        return Call(envelope.name, arguments), end


class Qwen(_Enveloped):
    """Qwen's tool-call format (`qwen`), also known as Hermes: each call is a JSON object in `<tool_call>` tags."""

    opening, closing = "<tool_call>", "</tool_call>"
    separator = f"{closing}\n{opening}"

    def _frame(self, name: str) -> tuple[str, str]:
        return f'\n{{"name": {to_json(name)}, "arguments": ', "}\n"


class Llama3(_Enveloped):
    """Llama 3's tool-call format (`llama3`): a JSON object, optionally after `<|python_tag|>`."""

    opening, closing = "<|python_tag|>", ""
    separator = "; "
    bare = True
    parallel = False  # Llama's template takes one call per turn, so several are parsed but never requested.
    _tail = re.compile(r"\s*;?")

    def _frame(self, name: str) -> tuple[str, str]:
        return f'{{"name": {to_json(name)}, "parameters": ', "}"

    def read_call(self, text: str, start: int) -> tuple[Call, int]:
        call, end = super().read_call(text, start)
        return call, expect(self._tail, text, end).end()
