"""Chooses each kernel's tile configuration from the Plan's tuning table."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain

from core.api.tuning import Knobs
from core.plan import Tuned

logger = logging.getLogger(__name__)


class TunedChoices:
    """Looks up tuned configurations. It only picks a kernel's own candidates, so a stale table cannot break one."""

    def __init__(self, table: Iterable[Tuned]) -> None:
        self._knobs = {each.key: each.knobs for each in table}
        self.taken: set[tuple[str, str, int]] = set()

    def choose(self, backend: str, shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
        """Return the candidate that the table names for this shape and token count, or else the first candidate."""
        first = next(rest := iter(candidates))
        if (knobs := self._knobs.get(key := (backend, shape, tokens))) is None:
            return first
        for each in chain([first], rest):
            if asdict(each) == knobs:
                self.taken.add(key)
                return each
        logger.warning("%s has no such candidate as the tuning table's for %s at %d tokens", *key)
        return first
