"""Creates llguidance's matchers. Their limits count work, not time, so that every rank hits them at the same point."""

from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_LONGEST_PROBLEM = 400


@dataclass(frozen=True, slots=True)
class _Pieces:
    """A vocabulary, with the attributes that llguidance's `TokenizerWrapper` reads from a tokenizer."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only a grammar that forces tokens would need to encode text.


def make_tokenizer(tokens: Sequence[bytes], special: Sequence[int], ends: Sequence[int]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Pieces(tokens, special, ends[0])), eos_token=list(ends))


def first_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Build a matcher in a grammar's initial state, to be copied for each request. This releases the GIL."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # The first mask is the slowest, since it builds much of the lexer.
    return matcher


def problem_of(matcher: LLMatcher) -> str | None:
    """Return a matcher's error as one short line, or None if it has no error."""
    if not matcher.is_error():
        return None
    problem = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:_LONGEST_PROBLEM]
    return "it allows no next token" if problem == "NoExtensionBias" else problem
