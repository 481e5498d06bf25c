"""Size limits on one HTTP request. The limits on each sequence are in `SamplingParams`."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from msgspec import Meta

from core.errors import RequestError

MAX_BODY_BYTES = 2**26
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**22
MAX_JSON_BRANCHES = 2**18
"""The limit on a body's JSON objects, arrays and keys, which take far longer to decode than token ids do."""
MAX_CHOICES = 128
MAX_SEQUENCES = 4096
MAX_INPUT_SIZE = 2**24
"""The limit on prompt tokens and parameter values, summed over a request's sequences.

Each sequence gets its own copy of its prompt and parameters, so a small body could otherwise use gigabytes.
"""
MAX_TOP_LOGPROBS_IN_REPLY = 2**24
"""The limit on the top logprobs that a request's sequences can generate. Each takes 8 bytes until it is written."""
MAX_MEDIA_BYTES = 2**29
"""The limit on a request's images and audio after preprocessing. Its samples share one copy."""
MAX_PROMPT_CHARACTERS = 2**24
"""The limit on a request's prompt text.

Without it, an oversized batch could be tokenized for a minute before it is rejected.
"""
MAX_TOKENIZE_CHARACTERS = 2**23
MAX_MESSAGES = 2**15

Label = Annotated[str, Meta(max_length=1024)]
"""The type of a `rid` or a `cache_salt`: a string of limited length."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)


def check_json_shape(body: bytes) -> None:
    """Reject a JSON body that has too many values or is nested too deeply, without decoding it.

    Decoding holds the GIL, so even in a thread a huge body would stall every stream.
    """
    if len(body) <= MAX_JSON_BRANCHES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens, closes = (marks == ord("[")) | (marks == ord("{")), (marks == ord("]")) | (marks == ord("}"))
    if np.count_nonzero(closes | (marks == ord(","))) > MAX_JSON_VALUES:
        raise RequestError(f"the body has more than the limit of {MAX_JSON_VALUES:,} JSON values", status=413)
    if np.count_nonzero(opens | (marks == ord(":"))) > MAX_JSON_BRANCHES:
        message = f"the body has more than the limit of {MAX_JSON_BRANCHES:,} JSON objects, arrays and keys"
        raise RequestError(message, status=413)
    if np.where(opens[opens | closes], 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"the body is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def check_sequence_count(count: int, param: str = "n") -> None:
    if count > MAX_SEQUENCES:
        counted = f"{param} has {count} elements" if param in ("input", "documents") else f"prompts times n is {count}"
        raise RequestError(f"{counted}; one request may ask for at most {MAX_SEQUENCES}", param)


def check_message_count(messages: object, param: str) -> None:
    """Reject a list of too many messages, before it is parsed. Anything but a list is left for the parser to reject."""
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        raise RequestError(f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}", param)


def check_characters(texts: Iterable[str], limit: int, param: str) -> int:
    """Return the total length of `texts`, or raise `RequestError` if it exceeds `limit`."""
    if (count := sum(map(len, texts))) > limit:
        raise RequestError(f"{param} has {count:,} characters; the limit is {limit:,}", param)
    return count
