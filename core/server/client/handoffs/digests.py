"""A short hash of what one request's KV depends on, by which two workers find out that it would not be the same."""

import hashlib
from array import array

from core.messages import Request

_PART_BYTES = 10
_CAUSES = (
    "the workers made different prompts of this request; compare their tokenizers, chat templates and context lengths",
    "the workers have different LoRA adapters for this request; load the same files on both",
    "the workers' weights have different versions; compare their /get_weight_version, and update both",
)
"""What it means if each part of two digests differs."""


def digest(request: Request, length: int, adapter: str, weight_version: str | None) -> bytes:
    """Hash the prompt, the adapter's fingerprint and the weights' version, each by itself. None fits any version."""
    media = [(each.start, each.stop, each.digest) for each in request.media]
    parts = [repr((length, media)).encode() + array("i", request.prompt).tobytes(), adapter.encode()]
    parts += [] if weight_version is None else [ascii(weight_version).encode()]
    return b"".join(hashlib.sha256(each).digest()[:_PART_BYTES] for each in parts)


def disagreement(one: bytes, other: bytes) -> str | None:
    """Say why the workers that made these digests cannot serve the request together, or return None if they can."""
    compared = _CAUSES if len(one) == len(other) else _CAUSES[:-1]
    for index, cause in enumerate(compared):
        part = slice(index * _PART_BYTES, (index + 1) * _PART_BYTES)
        if one[part] != other[part]:
            return cause
    return None
