"""Muse's format (`muse`). A reply is a series of messages, each to the model itself, the user or a function."""

from collections.abc import Mapping
from typing import Any

from core.api.chat import (
    Call,
    CallStart,
    ChannelFormat,
    MessageKind,
    Reader,
    Reading,
    Rules,
    Schemas,
    ToolCallFormat,
    literal,
)
from core.backends.chat.xml_calls import Atem

_TO, _BODY, _END_OF_MESSAGE, _END_OF_TURN = "to=", "<|message|>", "<|eom|>", "<|eot|>"
_KINDS: Mapping[str, MessageKind] = {"self": "reasoning", "user": "text", "": "text"}
_ATEM = Atem()


class MuseChannels(ChannelFormat):
    """Muse's recipients. A message to `self` is reasoning, and one to `user` or to nobody is the answer."""

    opening, closing = f" {_TO}self{_BODY}", _END_OF_MESSAGE
    answer_opening = f" {_TO}user{_BODY}"
    header_starts = f" {_TO}", _TO, _BODY
    ends = _END_OF_MESSAGE, _END_OF_TURN
    call_opening_rule = literal(" ")
    shared_start = " ", _TO

    def kind(self, header: str) -> MessageKind:
        return _KINDS.get(header.strip().removeprefix(_TO), "call")


class MuseCalls(ToolCallFormat):
    """A call in Muse's format: a message to the function, whose body is a block of `Atem`."""

    opening, closing = _TO, ""
    separator = f"{_END_OF_MESSAGE}{MuseChannels.next_message} {_TO}"
    inner_markers = _BODY, separator, *_ATEM.markers
    stop_markers = (_END_OF_TURN,)
    opening_is_reserved = False

    def write_call(self, call: Call) -> str:
        return call.name + _BODY + _ATEM.write([call])

    def read_call(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        """Parse one message. The prompt lists a function `f` as `f.*`, so the model may call it `f.f`."""
        yield from reader.name()
        yield from reader.expect(_BODY, _ATEM.opening)
        meant = {f"{name}.{name}": name for name in schemas} | {name: name for name in schemas}
        for event in _ATEM.read(reader, {written: schemas[name] for written, name in meant.items()}):
            yield CallStart(meant.get(event.name, event.name)) if isinstance(event, CallStart) else event

    def read(self, reader: Reader, schemas: Schemas) -> Reading[None]:
        """Parse messages for as long as they are to functions."""
        while True:
            yield from self.read_call(reader, schemas)
            end = reader.position
            if not (yield from reader.accept(self.separator)) or (yield from reader.name()) in _KINDS:
                reader.position = end
                return
            reader.position = end + len(self.separator)

    def call_rule(self, name: str, schema: Mapping[str, Any], lenient: bool, rules: Rules) -> str:
        call = _ATEM.call_rule(name, schema, lenient, rules)
        return f"{literal(name + _BODY + _ATEM.opening)} {call} {literal(_ATEM.padding + _ATEM.closing)}"
