"""Validates and preprocesses a request's images and audio. Only inline data is read: no URL or path is opened."""

import binascii
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from urllib.parse import unquote

from core.api.models import Modality, Tower
from core.errors import RequestError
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


class MediaReader:
    """Preprocesses attachments for a model's vision and audio encoders, and expands their placeholder tokens."""

    def __init__(self, plan: Plan) -> None:
        self._towers = {tower.kind: tower for tower in plan.towers}
        self._possible = {tower.kind for tower in plan.model.towers}
        self._context_length = plan.context_length
        self._prepare = {kind: resolve_name(f"core.media.{kind}:prepare") for kind in self._towers}

    def check(self, attachments: Sequence[Attachment]) -> None:
        """Check the attachments' modalities, number and total tokens, without decoding them."""
        for kind in sorted({each.kind for each in attachments} - self._towers.keys()):
            hint = "; that takes --enable-multimodal and the extra `media`" if kind in self._possible else ""
            raise RequestError(f"this model was loaded without {kind} input{hint}", "messages")
        if len(attachments) > MAX_ATTACHMENTS:
            raise RequestError(f"there are {len(attachments)} attachments; the limit is {MAX_ATTACHMENTS}", "messages")
        if (tokens := sum(self._towers[each.kind].tokens for each in attachments)) > self._context_length:
            message = f"the attachments take {tokens} tokens, but the context holds {self._context_length}"
            raise RequestError(message, "messages")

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
        counts = Counter(each.kind for each in attachments)
        for kind in counts:
            tower = self._towers[kind]
            opening, placeholder, closing = map(text_of, (tower.opening_token, tower.token, tower.closing_token))
            prompt = prompt.replace(placeholder, f"\n\n{opening}{placeholder}{closing}\n\n")
        tokens, starts = self._expand_placeholders(tokenize(prompt), counts)
        media = []
        for number, each in enumerate(attachments, 1):
            try:
                data = self._prepare[each.kind](_decode(each.source))
            except RequestError as error:
                raise RequestError(f"attachment {number} ({each.kind}): {error}", "messages") from error
            start, length = starts[each.kind].pop(0), self._towers[each.kind].tokens
            media.append(Media(each.kind, start, start + length, data, hashlib.sha256(data).digest()))
        return tokens, tuple(media)

    def _expand_placeholders(
        self, tokens: list[int], counts: Counter[Modality]
    ) -> tuple[list[int], dict[Modality, list[int]]]:
        """Repeat each placeholder once for each embedding that its encoder produces.

        Also return where each run starts.
        """
        towers: dict[int, Tower] = {self._towers[kind].token: self._towers[kind] for kind in counts}
        for token, tower in towers.items():
            if (found := tokens.count(token)) != counts[tower.kind]:
                raise RequestError(
                    f"the prompt has {found} {tower.kind} placeholders for {counts[tower.kind]} attachments: "
                    "a message spells one out, or the chat template leaves one out",
                    "messages",
                )
        expanded: list[int] = []
        starts: dict[Modality, list[int]] = {kind: [] for kind in counts}
        for token in tokens:
            if token in towers:
                starts[towers[token].kind].append(len(expanded))
            expanded += [token] * (towers[token].tokens if token in towers else 1)
        return expanded, starts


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
