"""Divides the decoding requests among a pipeline's steps in flight, so that every stage has one to run."""

import itertools

import numpy as np

from core.engine.cache.request_table import RequestTable
from core.engine.step import Ints


class Microbatches:
    """Chooses the requests that decode in a pipeline's next step.

    The first stage needs a request's latest token, and the last stage samples it. So a request decodes in only one step
    in flight, though the chunks of its prompt follow each other through the stages.
    """

    def __init__(self, table: RequestTable, stages: int) -> None:
        self._table = table
        self._stages = stages
        self._clock = itertools.count()
        self._last_busy = np.zeros(len(table.known), np.int64)
        """By request index, when the request was last found unable to decode."""

    def decodable_rows(self) -> Ints:
        """Return one step's share of the decoding requests: those that have had their latest token the longest."""
        table = self._table
        rows = table.decodable_rows()
        has_token = table.decoding & (table.known > table.scheduled)
        self._last_busy[~has_token] = next(self._clock)
        ready = rows[has_token[rows]]
        share = -(-len(rows) // self._stages)
        return np.sort(ready[self._last_busy[ready].argsort(kind="stable")[:share]])
