"""What the frontend sends to the engine."""

from msgspec import Struct

from core.api.models import Modality
from core.messages.sampling_params import SamplingParams


class Media(Struct, frozen=True):
    """A preprocessed image or audio clip, and the prompt positions from `start` to `stop` that its embeddings fill."""

    kind: Modality
    start: int
    stop: int
    data: bytes
    digest: bytes
    """A hash of the content, from which the prefix cache's keys for these positions are made."""


class Request(Struct, frozen=True, tag=True):
    """A request to generate tokens. The frontend has already checked it against the vocabulary and context length."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: list[int]
    group: int = 0
    """The DP rank, within the replica, of the DP-attention group that is to run the request."""
    grammar: str | None = None
    """The grammar that the output must follow, in llguidance's JSON form. `Vocabulary` must have been sent first."""
    media: tuple[Media, ...] = ()
    cache_salt: str = ""
    """The request shares cached prefixes only with requests that have the same salt."""


class Vocabulary(Struct, frozen=True, tag=True):
    """What structured output needs to know of the tokenizer. It is sent once, before the first grammar."""

    tokens: list[bytes]
    special: list[int]
    """The ids of the special tokens, which stand for no text."""
    ends: list[int]
    """The ids of the tokens that end a sequence."""


class Abort(Struct, frozen=True, tag=True):
    """Drop a request. It gets no answer, and an id that has already finished is ignored."""

    id: int


class Flush(Struct, frozen=True, tag=True):
    """Empty the prefix cache, if no request is running or waiting."""


Command = Request | Vocabulary | Abort | Flush
