"""Which replica, or which attention group, takes a request. Each has a prefix cache of its own."""

from collections import OrderedDict
from collections.abc import Sequence

_SHORTEST_PREFIX = 16
_REMEMBERED = 2**16
# A cached prefix is worth this many more open requests than the idlest has.
_TOLERATED_LEAD = 4


class Router:
    def __init__(self, count: int) -> None:
        self._open = [0] * count
        self._seen: OrderedDict[int, int] = OrderedDict()
        """From the hash of a prefix to where it last went."""

    def route(self, prompt: Sequence[int], salt: str = "") -> int:
        """Where its longest known prefix went, unless that is much the busier."""
        powers = range(len(prompt).bit_length() if len(self._open) > 1 else 0)
        lengths = [2**power for power in powers if 2**power >= _SHORTEST_PREFIX]
        keys = [hash((salt, tuple(prompt[:length]))) for length in lengths]
        chosen = idlest = self._open.index(min(self._open))
        for known in (self._seen[key] for key in keys if key in self._seen):
            chosen = known if self._open[known] < self._open[idlest] + _TOLERATED_LEAD else chosen
        for key in keys:
            self._seen[key] = chosen
            self._seen.move_to_end(key)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        self._open[chosen] += 1
        return chosen

    def release(self, dp_rank: int) -> None:
        self._open[dp_rank] -= 1
