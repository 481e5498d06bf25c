"""Computes the token bitmasks that say which tokens each request's grammar allows next."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import (
    allocate_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)
from numpy.typing import NDArray

from core.grammar.matchers import first_matcher, make_tokenizer, problem_of
from core.messages import Vocabulary

_MASK_THREADS = 4
_BACKGROUND_THREADS = 32


class Masks:
    """Holds an llguidance matcher for each request that has a grammar, and computes their token bitmasks."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = make_tokenizer(vocabulary.tokens, vocabulary.special, vocabulary.ends)
        self._background = ThreadPoolExecutor(_BACKGROUND_THREADS, "grammar")
        self._executor = LLExecutor(_MASK_THREADS)
        self._matchers: dict[int, LLMatcher] = {}
        self._prepared: dict[int, Future[tuple[bytes, float]]] = {}
        """Masks being computed in the background. Like `_matchers`, this is keyed by request id."""

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._matchers

    def __len__(self) -> int:
        return len(self._matchers)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        """Build a grammar's initial matcher in a background thread. Pass the result to `start`."""
        return self._background.submit(first_matcher, self._tokenizer, grammar)

    def start(self, request_id: int, compiled: LLMatcher) -> None:
        self._matchers[request_id] = compiled.deep_copy()

    def forget(self, request_id: int) -> None:
        self._matchers.pop(request_id, None)
        self._prepared.pop(request_id, None)

    def advance(self, request_id: int, tokens: list[int]) -> str | None:
        """Feed accepted tokens to a request's matcher. Return an error message if the grammar proved too complex."""
        matcher = self._matchers[request_id]
        for token in tokens:
            # A completed grammar allows only an EOS token, which the matcher does not need to consume.
            if not matcher.is_stopped():
                matcher.consume_token(token)
        return problem_of(matcher)

    def prepare(self, request_id: int) -> Future[tuple[bytes, float]]:
        """Start computing a request's next mask in a background thread.

        The future holds the mask and its CPU seconds.
        """
        future = self._prepared[request_id] = self._background.submit(_timed_mask, self._matchers[request_id])
        return future

    def has_prepared(self, request_id: int) -> bool:
        return request_id in self._prepared

    def bitmasks(self, request_ids: Sequence[int], paths: Sequence[list[int]]) -> NDArray[np.uint8]:
        """Return each request's token bitmasks, before and after each draft token in its path.

        The shape is `[requests, longest path + 1, bytes]`, with one bit per token. Masks after a token that the grammar
        forbids are meaningless. A request whose mask came from `prepare` must have an empty path.
        """
        depth = max(map(len, paths)) + 1
        words = allocate_token_bitmask(len(paths) * depth, self._tokenizer.vocab_size)
        single, several = [], []
        for index, (request_id, path) in enumerate(zip(request_ids, paths, strict=True)):
            if prepared := self._prepared.pop(request_id, None):
                words[index * depth] = np.frombuffer(prepared.result()[0], np.int32, words.shape[1])
            elif path:
                several.append((self._matchers[request_id], index * depth, path))
            else:
                single.append((self._matchers[request_id], index * depth))
        if single:
            fill_next_token_bitmask_par(self._executor, single, words)
        if several:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, several, words)
        return words.view(np.uint8).reshape(len(paths), depth, -1)


def _timed_mask(matcher: LLMatcher) -> tuple[bytes, float]:
    start = time.thread_time()
    return matcher.compute_bitmask(), time.thread_time() - start
