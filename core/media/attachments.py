"""Validates and preprocesses a request's images and audio. Only inline data is read: no URL or path is opened."""

import binascii
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol
from urllib.parse import unquote

from core.api.models import Modality, Processed
from core.errors import RequestError, context_overflow
from core.messages import Media
from core.plan import Plan

MAX_ATTACHMENTS = 64
MAX_BYTES = 20 * 2**20
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_PLAIN_ALPHABET = str.maketrans("-_", "+/", "= \t\r\n")


@dataclass(frozen=True, slots=True)
class Attachment:
    """One image or audio clip in a chat request, not yet decoded."""

    kind: Modality
    source: str
    """The file's content, as a `data:` URL or bare base64."""


class _FileReader(Protocol):
    """Decodes the files of one modality for its tower's processor. Both methods raise `RequestError`."""

    def count_tokens(self, file: bytes) -> int: ...

    def read(self, file: bytes) -> Processed: ...


class MediaReader:
    """Preprocesses attachments for a model's vision and audio encoders, and expands their placeholder tokens."""

    def __init__(self, plan: Plan) -> None:
        self._towers = {tower.kind: tower for tower in plan.towers}
        self._possible = {tower.kind for tower in plan.model.towers}
        self._context_length = plan.context_length
        # Imported by name, because each modality needs a library that may not be installed.
        self._readers: dict[Modality, _FileReader] = {
            tower.kind: resolve_name(f"core.media.{tower.kind}:Reader")(tower) for tower in plan.towers
        }

    def check(self, attachments: Sequence[Attachment]) -> None:
        """Check the attachments' modalities and number, and the tokens of those of fixed size, without reading any."""
        for kind in sorted({each.kind for each in attachments} - self._towers.keys()):
            hint = "; that takes --enable-multimodal and the extra `media`" if kind in self._possible else ""
            raise RequestError(f"this model was loaded without {kind} input{hint}", "messages")
        if len(attachments) > MAX_ATTACHMENTS:
            raise RequestError(f"there are {len(attachments)} attachments; the limit is {MAX_ATTACHMENTS}", "messages")
        towers = [self._towers[each.kind] for each in attachments]
        self._check_tokens(sum(tower.tokens for tower in towers if not tower.tokens_vary))

    def encode(
        self,
        prompt: str,
        attachments: Sequence[Attachment],
        tokenize: Callable[[str], list[int]],
        text_of: Callable[[int], str],
    ) -> tuple[list[int], tuple[Media, ...]]:
        """Tokenize a prompt and preprocess its attachments, which can be slow. Return the tokens and the media.

        `prompt` must have one placeholder for each attachment, as the model's chat template writes it.
        """
        self.check(attachments)
        for tower in map(self._towers.__getitem__, {each.kind for each in attachments}):
            opening, token, closing = map(text_of, (tower.opening_token, tower.token, tower.closing_token))
            prompt = prompt.replace(token, tower.template.format(opening=opening, token=token, closing=closing))
        tokens = tokenize(prompt)
        places = self._find_placeholders(tokens, attachments)
        expanded: list[int] = []
        media, taken = [], 0
        for place, (kind, processed) in sorted(zip(places, self._read(attachments), strict=True)):
            expanded += tokens[taken:place]
            media.append(Media.of(kind, len(expanded), processed))
            expanded += [tokens[place]] * processed.tokens
            taken = place + 1
        return expanded + tokens[taken:], tuple(media)

    def _check_tokens(self, tokens: int) -> None:
        if tokens > self._context_length:
            raise context_overflow(self._context_length, f"the attachments take {tokens} tokens", "messages")

    def _find_placeholders(self, tokens: list[int], attachments: Sequence[Attachment]) -> list[int]:
        """Return the index in `tokens` of each attachment's placeholder."""
        places = {}
        for kind, count in Counter(each.kind for each in attachments).items():
            placeholder = self._towers[kind].token
            places[kind] = [index for index, token in enumerate(tokens) if token == placeholder]
            if len(places[kind]) != count:
                raise RequestError(
                    f"the prompt has {len(places[kind])} {kind} placeholders for {count} attachments: "
                    "a message spells one out, or the chat template leaves one out",
                    "messages",
                )
        return [places[each.kind].pop(0) for each in attachments]

    def _read(self, attachments: Sequence[Attachment]) -> list[tuple[Modality, Processed]]:
        """Decode and process the attachments, once all their headers have shown that they are within the limits."""
        files, tokens, results = [], 0, []
        for number, each in enumerate(attachments, 1):
            with _blaming(number, each):
                files.append(_decode(each.source))
                tokens += self._readers[each.kind].count_tokens(files[-1])
        self._check_tokens(tokens)
        for number, (each, file) in enumerate(zip(attachments, files, strict=True), 1):
            with _blaming(number, each):
                results.append((each.kind, self._readers[each.kind].read(file)))
        return results


@contextmanager
def _blaming(number: int, attachment: Attachment) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"attachment {number} ({attachment.kind}): {error}", "messages") from error


def _decode(source: str) -> bytes:
    """Decode base64 leniently: it may be line-wrapped, unpadded, percent-encoded or in the URL-safe alphabet."""
    too_large = RequestError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
    if len(source) > 2 * MAX_BYTES:
        raise too_large
    header = _DATA_URL.match(source)
    digits = unquote(source[header.end() if header else 0 :]).translate(_PLAIN_ALPHABET)
    if len(digits) * 3 // 4 > MAX_BYTES:
        raise too_large
    try:
        return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError("it must be inline, as base64 or a data: URL; no URL or path is opened") from error
