"""Which tokens each request may take next."""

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


class Masks:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = make_tokenizer(vocabulary.tokens, vocabulary.special, vocabulary.ends)
        self._compiling = ThreadPoolExecutor(thread_name_prefix="grammar")
        self._executor = LLExecutor(_MASK_THREADS)
        self._matchers: dict[int, LLMatcher] = {}
        """By request id."""

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._matchers

    def __len__(self) -> int:
        return len(self._matchers)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        return self._compiling.submit(first_matcher, self._tokenizer, grammar)

    def start(self, request_id: int, compiled: LLMatcher) -> None:
        self._matchers[request_id] = compiled.deep_copy()

    def forget(self, request_id: int) -> None:
        self._matchers.pop(request_id, None)

    def advance(self, request_id: int, tokens: list[int]) -> str | None:
        """Returns what went wrong, if the grammar has proved too complex."""
        matcher = self._matchers[request_id]
        for token in tokens:
            # A grammar that is complete allows only an end token, and has no use for it.
            if not matcher.is_stopped():
                matcher.consume_token(token)
        return problem_of(matcher)

    def along(self, request_ids: Sequence[int], paths: Sequence[list[int]]) -> NDArray[np.uint8]:
        """`[requests, longest path + 1, bytes]`, a bit for each token: the masks before and after each token of a path.

        Past a token that the grammar forbids, they mean nothing.
        """
        depth = max(map(len, paths)) + 1
        words = allocate_token_bitmask(len(paths) * depth, self._tokenizer.vocab_size)
        jobs = [(self._matchers[each], index * depth, paths[index]) for index, each in enumerate(request_ids)]
        if single := [(matcher, place) for matcher, place, path in jobs if not path]:
            fill_next_token_bitmask_par(self._executor, single, words)
        if several := [job for job in jobs if job[2]]:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, several, words)
        return words.view(np.uint8).reshape(len(paths), depth, -1)
