"""The tool-call formats whose arguments are one JSON object: DeepSeek V3 and V3.1, Kimi, Qwen, Llama 3 and Mistral."""

# ruff: noqa: RUF001  (DeepSeek's markers are written with full-width bars.)

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from core.api.chat import (
    Call,
    CallDelta,
    CallEnd,
    CallStart,
    MalformedError,
    Reader,
    Reading,
    Rules,
    Schemas,
    ToolCallFormat,
    from_json,
    literal,
    to_json,
)

_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_KIMI_BEGIN, _KIMI_ARGUMENTS, _KIMI_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_MISTRAL_CALLS, _MISTRAL_ID, _MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class _Framed(ToolCallFormat):
    """A format in which a call is its JSON arguments between a prefix and a suffix."""

    @abstractmethod
    def _frame(self, name: str) -> tuple[str, str]:
        """Return the text before and the text after the arguments of a call to the function `name`."""

    def _prefix_rule(self, name: str) -> str:
        return literal(self._frame(name)[0])

    def write_call(self, call: Call) -> str:
        return call.arguments.join(self._frame(call.name))

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        return f"{self._prefix_rule(name)} {rules.json(schema, lenient)} {literal(self._frame(name)[1])}"


class DeepSeekV31(_Framed):
    """DeepSeek V3.1's tool-call format (`deepseekv31`): the name and the JSON arguments, between special tokens."""

    opening, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    inner_markers = _CALL_BEGIN, _SEPARATOR, _CALL_END

    def _frame(self, name: str) -> tuple[str, str]:
        return _CALL_BEGIN + name + _SEPARATOR, _CALL_END

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.expect(_CALL_BEGIN)
        yield CallStart((yield from reader.name()))
        yield from reader.expect(_SEPARATOR)
        yield from reader.json(CallDelta)
        yield from reader.expect(_CALL_END)


class DeepSeekV3(DeepSeekV31):
    """DeepSeek V3's tool-call format (`deepseekv3`): like V3.1's, but with the arguments in a Markdown code block."""

    separator = "\n"

    def _frame(self, name: str) -> tuple[str, str]:
        return f"{_CALL_BEGIN}function{_SEPARATOR}{name}\n```json\n", f"\n```{_CALL_END}"

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.expect(_CALL_BEGIN, "function", _SEPARATOR)
        yield CallStart((yield from reader.name()))
        yield from reader.expect("```")
        yield from reader.accept("json")
        yield from reader.json(CallDelta)
        yield from reader.expect("```", _CALL_END)


class KimiK2(_Framed):
    """Kimi-K2's tool-call format (`kimi_k2`): an id that holds the name, then JSON, between special tokens."""

    opening, closing = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    inner_markers = _KIMI_BEGIN, _KIMI_ARGUMENTS, _KIMI_END

    def call_id(self, name: str, index: int) -> str:
        return f"functions.{name}:{index}"

    def _frame(self, name: str) -> tuple[str, str]:
        return _KIMI_BEGIN + self.call_id(name, 0) + _KIMI_ARGUMENTS, _KIMI_END

    def _prefix_rule(self, name: str) -> str:
        return f"{literal(f'{_KIMI_BEGIN}functions.{name}:')} /[0-9]{{1,6}}/ {literal(_KIMI_ARGUMENTS)}"

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.expect(_KIMI_BEGIN)
        call_id = yield from reader.name()
        yield CallStart(call_id.removeprefix("functions.").rpartition(":")[0])
        yield from reader.expect(_KIMI_ARGUMENTS)
        yield from reader.json(CallDelta)
        yield from reader.expect(_KIMI_END)


class _Enveloped(_Framed):
    """A format in which a call is one JSON object that holds both the name and the arguments.

    Models use either `arguments` or `parameters`. An object with an unknown key is not treated as a call, because that
    key would be lost.
    """

    _other_keys: tuple[str, ...] = ("type",)

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        fields: dict[str, str] = {}
        streamed = False
        yield from reader.expect("{")
        while True:
            key = from_json((yield from reader.json()), str)
            key = "arguments" if key == "parameters" else key
            if key in fields or key not in ("name", "arguments", *self._other_keys):
                raise MalformedError(f"unexpected key {key!r}")
            yield from reader.expect(":")
            yield from reader.skip_space()
            streams = key == "arguments" and "name" in fields and (yield from reader.peek("{"))
            fields[key] = yield from reader.json(CallDelta if streams else None)
            streamed |= streams
            if key == "name":
                yield CallStart(from_json(fields[key], str))
            yield from reader.skip_space()
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not streamed:
            arguments = fields.get("arguments", "{}")
            # The arguments may be a JSON string, as in OpenAI's API.
            yield CallDelta(from_json(arguments) if arguments.startswith('"') else arguments)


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

    def _frame(self, name: str) -> tuple[str, str]:
        return f'{{"name": {to_json(name)}, "parameters": ', "}"


class Mistral(_Enveloped):
    """Mistral's tool-call format (`mistral`) as older models write it: `[TOOL_CALLS]` and a JSON array of calls.

    It also parses the later syntax, which `_CompactMistral` writes and enforces.
    """

    opening, closing = _MISTRAL_CALLS, "]"
    separator = ", "
    inner_markers = _MISTRAL_ID, _MISTRAL_ARGUMENTS
    block_start = " ["
    _other_keys = "type", "id"

    def variants(self) -> Sequence[ToolCallFormat]:
        return [self, _MistralWithId(), _TekkenMistral(), _CompactMistral(), _CompactMistralWithId()]

    def call_id(self, name: str, index: int) -> str:
        return f"call{index:05}"  # Mistral's templates insist on nine letters and digits.

    def _frame(self, name: str) -> tuple[str, str]:
        return f'{{"name": {to_json(name)}, "arguments": ', "}"

    def read(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        yield from reader.skip_space()
        if (yield from reader.accept("[")):
            yield from super().read(reader, schemas)
            return
        yield CallStart((yield from reader.name()))
        if (yield from reader.accept(_MISTRAL_ID)):
            yield from reader.name()
        yield from reader.expect(_MISTRAL_ARGUMENTS)
        yield from reader.json(CallDelta)
        yield CallEnd()


class _MistralWithId(Mistral):
    """Mistral's array of calls as the template of Mistral 7B v0.3 writes it, with an id that the model may omit."""

    def write_call(self, call: Call) -> str:
        return f'{self._frame(call.name)[0]}{call.arguments}, "id": "{self.call_id(call.name, 0)}"}}'

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        return f'{self._prefix_rule(name)} {rules.json(schema, lenient)} /(, "id": "[A-Za-z0-9]{{9}}")?\\}}/'


class _TekkenMistral(_MistralWithId):
    """Mistral's array of calls as Mistral Nemo writes it, with no space before the array."""

    block_start = "["


class _CompactMistral(Mistral):
    """Mistral's tool-call format as later models write it: `[TOOL_CALLS]NAME[ARGS]` and the JSON arguments."""

    closing = block_start = ""
    separator = _MISTRAL_CALLS

    def _frame(self, name: str) -> tuple[str, str]:
        return name + _MISTRAL_ARGUMENTS, ""


class _CompactMistralWithId(_CompactMistral):
    """Mistral's tool-call format as Mistral Small 3.2 writes it, with `[CALL_ID]` and an id after the name."""

    def _frame(self, name: str) -> tuple[str, str]:
        return name + _MISTRAL_ID + self.call_id(name, 0) + _MISTRAL_ARGUMENTS, ""

    def _prefix_rule(self, name: str) -> str:
        return f"{literal(name + _MISTRAL_ID)} /[A-Za-z0-9]{{9}}/ {literal(_MISTRAL_ARGUMENTS)}"
