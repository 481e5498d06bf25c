"""What the frontend sends to the engine."""

import hashlib

from msgspec import Struct

from core.api.models import Modality, Processed
from core.messages.control import Control
from core.messages.handoff import Fetch, Handoff
from core.messages.sampling_params import SamplingParams


class Media(Struct, frozen=True):
    """A preprocessed image or audio clip, and the prompt positions from `start` to `stop` that its embeddings fill."""

    kind: Modality
    start: int
    stop: int
    data: bytes
    digest: bytes
    """A hash of the content, from which the prefix cache's keys for these positions are made."""
    shape: tuple[int, ...] = (-1,)
    dtype: str = "uint8"
    """The NumPy type of the array that `data` holds."""
    columns: int = 0
    """Under M-RoPE, the width of the grid that the positions fill; otherwise 0."""

    @classmethod
    def of(cls, kind: Modality, start: int, processed: Processed) -> "Media":
        """Pack a processor's result, whose embeddings go from position `start` on."""
        data, shape = processed.data.tobytes(), processed.data.shape
        # The shape counts too: two images of one colour, one wide and one tall, have the same bytes.
        digest = hashlib.sha256(repr((shape, processed.columns)).encode())
        digest.update(data)
        stop = start + processed.tokens
        return cls(kind, start, stop, data, digest.digest(), shape, processed.data.dtype.name, processed.columns)

    @property
    def rope_offset(self) -> int:
        """What this adds to the RoPE positions of later tokens. A grid takes only as many as its longer side has."""
        tokens = self.stop - self.start
        return max(tokens // self.columns, self.columns) - tokens if self.columns else 0


class Request(Struct, frozen=True, tag=True):
    """A request to generate tokens, or to pool a prompt. The frontend has checked its token ids and its length."""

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
    priority: int = 0
    """Requests of higher priority are admitted first and preempted last."""
    preempts_below: int | None = None
    """If there is no room for the request, running ones whose priority is below this are preempted for it."""
    message_boundaries: tuple[int, ...] = ()
    """For a model with a recurrent state, the positions in the prompt at which a message may start or end, in order.

    Later prompts are likely to branch off there, so that is where the prefix cache wants snapshots.
    """
    second_segment: int = 0
    """For a cross-encoder, the position from which the prompt's token type is 1. With 0, it is 0 throughout."""
    adapter: int = 0
    """The id of a loaded LoRA adapter, or 0 for the base model."""
    handoff: Handoff | None = None
    """On a prefill or decode worker, what pairs the request with the same one on the other worker."""

    @property
    def cache_namespace(self) -> str:
        """What, besides their tokens, two requests must have in common to share a cached prefix."""
        return f"{self.adapter}:{self.cache_salt}"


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


Command = Request | Vocabulary | Abort | Fetch | Control
