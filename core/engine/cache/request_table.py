"""The state of the running requests, in preallocated arrays, so that a step needs no Python loop over them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from core.engine.cache.prefix_cache import Keys
from core.engine.step import NO_LOGPROBS, NULL_REQUEST_INDEX, Ints
from core.messages import Media, Request
from core.plan import Plan

_NO_TOKEN = -1


class RequestTable:
    """The host's state of each running request. Every array is indexed by request index."""

    def __init__(self, plan: Plan) -> None:
        rows = plan.max_sequences + 1
        self._keyed_by_pairs = plan.draft is not None and not plan.draft.model.block_size
        self._page_size, self._width = plan.kv.page_size, plan.step_width
        self.free_indices = list(range(rows - 1, NULL_REQUEST_INDEX, -1))
        self.ids = np.zeros(rows, np.int64)
        # One more than the context length: a prompt that fills it can still get logprobs, which yields a token.
        self.tokens = np.zeros((rows, plan.context_length + 1), np.int32)
        self.known = np.zeros(rows, np.int32)
        """How many of each request's tokens the host has seen, its prompt included."""
        self.scheduled = np.zeros(rows, np.int32)
        """An upper bound on each request's positions in the KV cache, once every launched step has run."""
        self.limits = np.zeros(rows, np.int32)
        """The length at which each request ends: its prompt plus `max_tokens`."""
        self.stop_tokens = np.full((rows, 1), _NO_TOKEN, np.int32)
        self.top_logprobs = np.zeros(rows, np.int32)
        """How many top logprobs each request wants, or `NO_LOGPROBS`."""
        self.logprob_temperatures = np.ones(rows, np.float32)
        self.decoding = np.zeros(rows, np.bool_)
        """Whether each request's whole prompt has been scheduled, and the request has not ended."""
        self.paused = np.zeros(rows, np.bool_)
        self.message_boundaries: list[tuple[int, ...]] = [()] * rows
        self.page_table = np.zeros((rows, plan.pages_per_sequence), np.int32)
        self.page_counts = np.zeros(rows, np.int32)

    def admit(self, request_index: int, request: Request, tokens: Ints, cached: int) -> None:
        """Fill in a newly admitted request, but for its pages. Its first `cached` tokens hit the prefix cache."""
        self.ids[request_index], self.paused[request_index] = request.id, False
        self.tokens[request_index, : len(tokens)] = tokens
        self.known[request_index], self.scheduled[request_index] = len(tokens), cached
        self.limits[request_index] = len(request.prompt) + request.max_tokens
        self.message_boundaries[request_index] = request.message_boundaries
        stops = request.stop_tokens
        if (extra := len(stops) - self.stop_tokens.shape[1]) > 0:
            self.stop_tokens = np.pad(self.stop_tokens, [(0, 0), (0, extra)], constant_values=_NO_TOKEN)
        self.stop_tokens[request_index] = stops + [_NO_TOKEN] * (self.stop_tokens.shape[1] - len(stops))
        params = request.params
        self.top_logprobs[request_index] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        is_scaled = params.logprobs_follow_temperature and not params.greedy
        self.logprob_temperatures[request_index] = params.temperature if is_scaled else 1

    def pages(self, request_index: int) -> Ints:
        return self.page_table[request_index, : self.page_counts[request_index]]

    def entries(self, request_index: int, start: int, stop: int) -> Ints:
        """Return the indices, in the flattened page table, of a request's pages from `start` to `stop`."""
        first = request_index * self.page_table.shape[1]
        return np.arange(first + start, first + stop, dtype=np.int32)

    def shortfalls(self, rows: Ints, page_counts: Ints) -> Ints:
        """Return how many pages each request lacks for one more decode step. `page_counts` is by request index."""
        needed = (self.scheduled[rows] + (self._width + self._page_size - 1)) // self._page_size
        shortfalls: Ints = np.maximum(needed - page_counts[rows], 0)
        return shortfalls

    def grow(self, rows: Ints, shortfalls: Ints, page_counts: Ints) -> list[Ints]:
        """Add the shortfalls to `page_counts`. Returns the new flat page table entries, in rounds of one a request."""
        rounds = []
        for round_number in range(shortfalls.max(initial=0)):
            short = rows[shortfalls > round_number]
            rounds.append(short * self.page_table.shape[1] + page_counts[short])
            page_counts[short] += 1
        return rounds

    def cache_keys(self, tokens: Ints, count: int, media: Sequence[Media]) -> Keys:
        """Return the prefix cache's keys for the first `count` positions.

        A key covers all that its position adds to the KV cache: the token, or the content of an image or audio clip.
        With an EAGLE or MTP draft it also covers the next token, on which that draft's KV depends.
        """
        if media:
            tokens = _with_fingerprints(tokens, media)
        if not self._keyed_by_pairs:
            return tokens[:count]
        following = tokens[1 : count + 1]
        pairs: Keys = tokens[: len(following)].astype(np.int64) << 32 | following.view(np.uint32)
        return pairs

    def cached_keys(self, request_index: int, media: Sequence[Media], may_be_resampled: bool = False) -> Keys:
        """Return the cache keys of the positions that are in a request's pages, or are scheduled to be.

        If a grammar may have resampled the last token, a draft's KV may still be that of the token that it replaced.
        """
        tokens = self.tokens[request_index, : self.known[request_index] - (may_be_resampled and self._keyed_by_pairs)]
        return self.cache_keys(tokens, self.scheduled[request_index], media)

    def decodable_rows(self) -> Ints:
        """Return the request indices that can decode, except those that steps in flight may bring to their limit."""
        return np.flatnonzero(self.decoding & ~self.paused & (self.scheduled + 1 < self.limits)).astype(np.int32)

    def append(self, rows: Ints, tokens: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """Append each request's new tokens, up to its first stop token or its length limit.

        Returns how many tokens each kept, the request indices that met a stop token, and those that met their limit.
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
    """Replace each media placeholder with the next 31 bits of its content's hash, negative so as to match no token."""
    keys = tokens.copy()
    for each in media:
        bits = hashlib.shake_256(each.kind.encode() + each.digest).digest(keys.itemsize * (each.stop - each.start))
        keys[each.start : each.stop] = np.frombuffer(bits, np.int32) | np.iinfo(np.int32).min
    return keys
