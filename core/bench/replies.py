"""Parses one streamed response, and records when each chunk arrived."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

_MAX_ERROR_LENGTH = 300


class ReplyError(Exception):
    """A request failed, or its response was incomplete."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The token counts and chunk timings of one successful request."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    chunk_times: "array[float]"
    """When each output chunk arrived, in seconds since the request was sent."""


class _Choice(Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def is_role_only(self) -> bool:
        """Whether this chunk holds only the role, which some servers send before they have a token."""
        return self.delta is not None and [key for key, value in self.delta.items() if value] == ["role"]


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class EventReader:
    """Decodes the bytes of server-sent events, which may be split anywhere."""

    def __init__(self) -> None:
        self._unfinished_line = b""

    def feed(self, content: bytes) -> Iterator[_Event]:
        """Yield the events that `content` completes. Raises `ReplyError` for one that is malformed, or an error."""
        *lines, self._unfinished_line = (self._unfinished_line + content).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[len("data:") :].strip()) not in (b"", b"[DONE]"):
                try:
                    event = _decode_event(data)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise ReplyError(f"an event is not in OpenAI's format: {error}") from None
                if event.error:
                    raise ReplyError(error_message(data))
                yield event


class ReplyReader:
    """Builds a `Reply` from the bytes of a stream."""

    def __init__(self) -> None:
        self._events = EventReader()
        self._chunk_times = array("d")
        self._usage: _Usage | None = None
        self._has_finished = False

    def feed(self, content: bytes, seconds: float) -> None:
        for event in self._events.feed(content):
            self._take(event, seconds)

    def reply(self) -> Reply:
        if not self._has_finished:
            raise ReplyError("the stream ended without a finish_reason")
        if not (usage := self._usage):
            raise ReplyError("the server ignored stream_options.include_usage, so its tokens cannot be counted")
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        return Reply(usage.prompt_tokens, usage.completion_tokens, cached or 0, self._chunk_times)

    def _take(self, event: _Event, seconds: float) -> None:
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            self._has_finished |= choice.finish_reason is not None
            if choice.finish_reason or not choice.is_role_only:
                self._chunk_times.append(seconds)


def error_message(body: bytes) -> str:
    """Extract the message from an error response's body, as one short line that is safe to print."""
    said: Any = body.decode(errors="replace")
    try:
        found = msgspec.json.decode(said)
        for key in ("error", "detail", "message"):
            found = found.get(key, found) if isinstance(found, dict) else found
        said = found if isinstance(found, str) else said
    except msgspec.DecodeError:
        pass
    return "".join(each for each in " ".join(said.split()) if each.isprintable())[:_MAX_ERROR_LENGTH]
