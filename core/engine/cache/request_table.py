"""The running requests, as preallocated arrays with a row each, so that a step needs no loop over them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from core.engine.cache.prefix_cache import Keys
from core.engine.step import NO_LOGPROBS, NULL_ROW, Ints
from core.messages import Media, Request
from core.plan import Plan

_NO_TOKEN = -1


class RequestTable:
    def __init__(self, plan: Plan) -> None:
        rows = plan.max_sequences + 1
        self._keyed_by_pairs = plan.draft is not None
        self.free_rows = list(range(rows - 1, NULL_ROW, -1))
        self.ids = np.zeros(rows, np.int64)
        # One more than the context: a prompt that fills it can still be scored, which yields a token.
        self.tokens = np.zeros((rows, plan.context_length + 1), np.int32)
        self.known = np.zeros(rows, np.int32)
        """How many of a row's tokens the host has seen."""
        self.scheduled = np.zeros(rows, np.int32)
        """An upper bound on its cached positions once every launched step has run."""
        self.limits = np.zeros(rows, np.int32)
        self.stop_tokens = np.full((rows, 1), _NO_TOKEN, np.int32)
        self.top_logprobs = np.zeros(rows, np.int32)
        self.decoding = np.zeros(rows, np.bool_)
        self.paused = np.zeros(rows, np.bool_)
        self.page_table = np.zeros((rows, plan.pages_per_sequence), np.int32)
        self.page_counts = np.zeros(rows, np.int32)

    def admit(self, row: int, request: Request, tokens: Ints, pages: Ints, cached: int) -> None:
        self.ids[row], self.paused[row] = request.id, False
        self.tokens[row, : len(tokens)] = tokens
        self.known[row], self.scheduled[row] = len(tokens), cached
        self.limits[row] = len(request.prompt) + request.max_tokens
        stops = request.stop_tokens
        if (extra := len(stops) - self.stop_tokens.shape[1]) > 0:
            self.stop_tokens = np.pad(self.stop_tokens, [(0, 0), (0, extra)], constant_values=_NO_TOKEN)
        self.stop_tokens[row] = stops + [_NO_TOKEN] * (self.stop_tokens.shape[1] - len(stops))
        self.top_logprobs[row] = NO_LOGPROBS if request.params.logprobs is None else request.params.logprobs
        self.page_table[row, : len(pages)] = pages
        self.page_counts[row] = len(pages)

    def pages(self, row: int) -> Ints:
        return self.page_table[row, : self.page_counts[row]]

    def entries(self, row: int, start: int, stop: int) -> Ints:
        """Flat indices into the page table."""
        first = row * self.page_table.shape[1]
        return np.arange(first + start, first + stop, dtype=np.int32)

    def cache_keys(self, tokens: Ints, count: int, media: Sequence[Media]) -> Keys:
        """What the first `count` cached positions depend on: their content and, with a draft, that of the next."""
        if media:
            tokens = _with_fingerprints(tokens, media)
        if not self._keyed_by_pairs:
            return tokens[:count]
        following = tokens[1 : count + 1]
        pairs: Keys = tokens[: len(following)].astype(np.int64) << 32 | following.view(np.uint32)
        return pairs

    def cached_keys(self, row: int, media: Sequence[Media]) -> Keys:
        """Of the positions that are, or are about to be, in the row's pages."""
        return self.cache_keys(self.tokens[row, : self.known[row]], self.scheduled[row], media)

    def decodable_rows(self) -> Ints:
        """Leaves out requests that the steps in flight may bring to their length limit."""
        return np.flatnonzero(self.decoding & ~self.paused & (self.scheduled + 1 < self.limits)).astype(np.int32)

    def append(self, rows: Ints, tokens: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """Record each row's tokens up to its end, if it reaches one.

        Returns how many were kept, then the rows that met a stop token, then those that met their limit.
        """
        offsets = np.arange(tokens.shape[1])
        positions = self.known[rows, None] + offsets
        real = (offsets < counts[:, None]) & self.decoding[rows, None]
        stops = (tokens[:, :, None] == self.stop_tokens[rows, None]).any(axis=2)
        ends = real & (stops | (positions + 1 >= self.limits[rows, None]))
        kept = real & (ends.cumsum(axis=1) - ends == 0)
        self.tokens[rows[kept.nonzero()[0]], positions[kept]] = tokens[kept]
        counts = kept.sum(axis=1, dtype=np.int32)
        self.known[rows] += counts
        stopped = (kept & stops).any(axis=1)
        return counts, rows[stopped], rows[(kept & ends).any(axis=1) & ~stopped]


def _with_fingerprints(tokens: Ints, media: Sequence[Media]) -> Ints:
    """In place of each placeholder, a further 31 bits of its content's hash, as a negative number that no token has."""
    keys = tokens.copy()
    for each in media:
        bits = hashlib.shake_256(each.kind.encode() + each.digest).digest(keys.itemsize * (each.stop - each.start))
        keys[each.start : each.stop] = np.frombuffer(bits, np.int32) | np.iinfo(np.int32).min
    return keys
