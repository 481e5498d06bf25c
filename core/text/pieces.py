"""Cuts a long text at places where that does not change its tokens.

Tokenizing a text at once takes over a hundred bytes for each character, and cannot be cancelled.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

PIECE_LENGTH = 2**16
_MARGIN = 512
_TRIES = 8
_WORD_END = re.compile(r"(?<=[^\W\d])[ \n,.\u3002\uff0c]")


def split_between_tokens(text: str, encode: Callable[[str], list[int]]) -> Iterator[str]:
    """Yield pieces of `text` whose tokens add up to those of the whole.

    A cut comes at the end of a word, and only if the text around it has the same tokens whole as in two. If there is
    no such place, the piece grows until there is one.
    """

    def is_clean(cut: int) -> bool:
        before, after = text[max(cut - _MARGIN, 0) : cut], text[cut : cut + _MARGIN]
        return encode(before) + encode(after) == encode(before + after)

    start = 0
    for target in range(PIECE_LENGTH, len(text), PIECE_LENGTH):
        candidates = (each.start() for each in _WORD_END.finditer(text, target, target + PIECE_LENGTH // 2))
        if cut := next(filter(is_clean, islice(candidates, _TRIES)), None):
            yield text[start:cut]
            start = cut
    yield text[start:]
