"""Cache-aware routing of requests to DP ranks: replicas or DP-attention groups, each with its own prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence

_SHORTEST_PREFIX = 16
_MAX_PREFIXES = 2**16
# Prefer a DP rank with a cached prefix until it has this many more open requests than the least loaded one.
_MAX_IMBALANCE = 4


class Router:
    """Chooses a DP rank for each request, weighing prefix cache hits against load."""

    def __init__(self, count: int) -> None:
        self._open = [0] * count
        self._seen: OrderedDict[int, int] = OrderedDict()
        """An LRU map from the hash of a prompt prefix to the DP rank that it was last routed to."""

    def route(self, prompt: Sequence[int], salt: str = "") -> int:
        """Choose a DP rank for a prompt, and count the request as open there until `release`.

        The choice is the rank that last got the prompt's longest known prefix, unless that rank is much busier than the
        least loaded one. Only prefixes whose length is a power of two are tracked.
        """
        powers = range(len(prompt).bit_length() if len(self._open) > 1 else 0)
        lengths = [2**power for power in powers if 2**power >= _SHORTEST_PREFIX]
        keys = [hash((salt, tuple(prompt[:length]))) for length in lengths]
        chosen = least_loaded = self._open.index(min(self._open))
        for known in (self._seen[key] for key in keys if key in self._seen):
            chosen = known if self._open[known] < self._open[least_loaded] + _MAX_IMBALANCE else chosen
        for key in keys:
            self._seen[key] = chosen
            self._seen.move_to_end(key)
        while len(self._seen) > _MAX_PREFIXES:
            self._seen.popitem(last=False)
        self._open[chosen] += 1
        return chosen

    def release(self, dp_rank: int) -> None:
        self._open[dp_rank] -= 1
