"""Answers the kernels' choices from the Plan's tuning table."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain

from core.api.tuning import Knobs
from core.plan import Tuned

logger = logging.getLogger(__name__)


class TunedChoices:
    """Only a listed candidate is taken, so a stale or edited table cannot make a kernel compute wrongly."""

    def __init__(self, table: Iterable[Tuned]) -> None:
        self._knobs = {each.key: each.knobs for each in table}
        self.taken: set[tuple[str, str, int]] = set()

    def choose(self, backend: str, shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
        first = next(rest := iter(candidates))
        if (knobs := self._knobs.get(key := (backend, shape, tokens))) is None:
            return first
        for each in chain([first], rest):
            if asdict(each) == knobs:
                self.taken.add(key)
                return each
        logger.warning("%s has no such candidate as the tuning table's for %s at %d tokens", *key)
        return first
