"""How much one HTTP request may ask for. `SamplingParams` has the limits on each sequence."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from msgspec import Meta

from core.errors import RequestError

MAX_BODY_BYTES = 2**26
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**22
MAX_JSON_BRANCHES = 2**18
"""Objects, arrays and keys, which take far longer to decode than the token ids that fill a large body."""
MAX_CHOICES = 128
MAX_SEQUENCES = 4096
MAX_INPUT_SIZE = 2**24
"""Each sequence gets its own copy of a prompt and its parameters, so a small body can ask for gigabytes."""
MAX_PROMPT_CHARACTERS = 2**24
"""Otherwise a batch would be found too large only after a minute of tokenizing."""
MAX_TOKENIZE_CHARACTERS = 2**23
MAX_MESSAGES = 2**15

Label = Annotated[str, Meta(max_length=1024)]
"""A `rid` or a `cache_salt`."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)


def check_json_shape(body: bytes) -> None:
    """Before it is decoded, which no thread can do without stopping every stream."""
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
        raise RequestError(f"prompts times n is {count}; one request may ask for at most {MAX_SEQUENCES}", param)


def check_characters(texts: Iterable[str], limit: int, param: str) -> int:
    if (count := sum(map(len, texts))) > limit:
        raise RequestError(f"{param} has {count:,} characters; the limit is {limit:,}", param)
    return count
