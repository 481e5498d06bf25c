from collections.abc import Sequence

from core.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 4
# No real text needs this many tokens to reach the end of a character; without a limit, a run of invalid
# bytes would be decoded again at every token.
_MOST_HELD = 32


class Detokenizer:
    """Turns tokens into text as they come, holding back those that end inside a character.

    A token's text can depend on the one before (a leading space is dropped at the start), so each is decoded
    behind the tokens of the previous piece.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        while _UNFINISHED in self._decode(self._context):
            del self._context[0]  # Stray bytes would spoil, or be completed by, the ones that follow.
        self._context_length = len(self._decode(self._context))
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if text.endswith(_UNFINISHED) and len(self._held) < _MOST_HELD:
            return ""
        if text:
            self._context, self._context_length = self._held, len(self._decode(self._held))
        else:
            # A skipped special token, or a dropped space: it cannot stand in for the context, only add to it.
            self._context = self._context[:_MOST_HELD] + self._held
        self._held = []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._decode(self._context + self._held)[self._context_length :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip_special_tokens)
