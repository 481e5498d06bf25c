from collections.abc import Container, Sequence
from itertools import islice

from core.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 4
# Without a limit, a run of tokens that all end inside a character would be decoded again at every token.
_MOST_HELD = 32


class Detokenizer:
    """Turns tokens into text as they come, holding back those that end inside a character.

    A token's text can depend on the one before (a leading space is dropped at the start), so each is decoded
    behind the tokens of the previous piece.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._context = list(islice(filter(self._has_text, reversed(prompt)), _PROMPT_CONTEXT))[::-1]
        while _UNFINISHED in self._decode(self._context):
            del self._context[0]  # Stray bytes would spoil, or be completed by, the ones that follow.
        self._context_length = len(self._decode(self._context))
        self._held: list[int] = []

    def add(self, token: int) -> str:
        if not self._has_text(token):
            return ""
        self._held.append(token)
        text = self.rest()
        unfinished = text.endswith(_UNFINISHED)
        if unfinished and len(self._held) < _MOST_HELD:
            return ""
        self._context, self._held = self._held, []
        self._context_length = len(self._decode(self._context)) - unfinished
        return text.removesuffix(_UNFINISHED)  # The next token may still complete that character.

    def rest(self) -> str:
        """The text that is held back."""
        return self._decode(self._context + self._held)[self._context_length :]

    def _has_text(self, token: int) -> bool:
        """One that has none cannot stand in for the context."""
        return token not in self._skipped and self._tokenizer.has_text(token)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
