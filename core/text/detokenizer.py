"""Incremental detokenization of a stream of generated tokens."""

from collections.abc import Container, Sequence
from itertools import islice

from core.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 4
# The limit on held tokens. Without it, a run of tokens that all end inside a character would be decoded again at every
# token.
_MAX_HELD = 32


class Detokenizer:
    """Decodes tokens to text one at a time, holding back those that end inside a multi-byte character.

    A token's text can depend on the previous token (a leading space is dropped at the start of a text), so each is
    decoded with the tokens of the previous piece as context.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._context = list(islice(filter(self._has_text, reversed(prompt)), _PROMPT_CONTEXT))[::-1]
        if _UNFINISHED in self._decode(self._context):
            # Stray bytes would corrupt, or merge with, the bytes that follow. Any plain text keeps a leading space.
            self._context = tokenizer.encode("a", add_special_tokens=False)
        self._context_length = len(self._decode(self._context))
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Add one token, and return the text that is now complete, which may be empty."""
        if not self._has_text(token):
            return ""
        self._held.append(token)
        text = self.rest()
        unfinished = text.endswith(_UNFINISHED)
        if unfinished and len(self._held) < _MAX_HELD:
            return ""
        self._context, self._held = self._held, []
        self._context_length = len(self._decode(self._context)) - unfinished
        return text.removesuffix(_UNFINISHED)  # The next token may still complete that character.

    def rest(self) -> str:
        """Return the text of the tokens that are being held back."""
        return self._decode(self._context + self._held)[self._context_length :]

    def _has_text(self, token: int) -> bool:
        """Whether a token adds text. One that adds none is ignored, because it cannot serve as decoding context."""
        return token not in self._skipped and self._tokenizer.has_text(token)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
