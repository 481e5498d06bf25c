"""What the frontend sends to the engine."""

from msgspec import Struct

from core.messages.sampling_params import SamplingParams
from core.plan.description import Modality


class Media(Struct, frozen=True):
    """An image or a clip, ready for its tower, and the positions of the prompt that it fills."""

    kind: Modality
    start: int
    stop: int
    data: bytes
    digest: bytes


class Request(Struct, frozen=True, tag=True):
    """Already checked against the vocabulary and the context."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: list[int]
    group: int = 0
    """The attention group that is to run it."""
    grammar: str | None = None
    """What its text must follow, in llguidance's JSON form. The `Vocabulary` has been sent before."""
    media: tuple[Media, ...] = ()
    cache_salt: str = ""
    """It shares cached prefixes only with requests that have the same."""


class Vocabulary(Struct, frozen=True, tag=True):
    """What grammars need to know of the tokenizer. It is sent once, before the first request that has one."""

    tokens: list[bytes]
    special: list[int]
    """They stand for no text."""
    ends: list[int]


class Abort(Struct, frozen=True, tag=True):
    """Drop a request. It gets no answer, and an id that has already finished is ignored."""

    id: int


class Flush(Struct, frozen=True, tag=True):
    """Empty the prefix cache, if no request is running or waiting."""


Command = Request | Vocabulary | Abort | Flush
