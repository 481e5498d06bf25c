"""The responses that `previous_response_id` and item references can name, kept in memory up to a number of bytes."""

import secrets
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass

from core.errors import RequestError

_ENTRY_OVERHEAD = 512
"""An upper bound on the bytes of an entry's key, its record and its slot in the table."""
_MIN_ENTRIES = 8
"""No response may take more than one of this many equal parts of the store, so none evicts all the others."""
_ID_DIGITS = 32


def new_response_id() -> str:
    """Return an id that cannot be guessed, since whoever knows it can read the response."""
    return f"resp_{secrets.token_hex(_ID_DIGITS // 2)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Return the id of a response's output item. It says where the item is, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


@dataclass(frozen=True, slots=True)
class Stored:
    """A finished response. Everything is JSON, whose size in memory is known exactly."""

    response: bytes
    input: bytes
    """The list of all items before the output, those of earlier responses too, which may be evicted first."""
    output: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return _ENTRY_OVERHEAD + sum(map(sys.getsizeof, (self.response, self.input, self.output, *self.output)))


class ResponseStore:
    """Keeps the most recently used responses. Any thread may use it, since large replies are rendered in one."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.RLock()

    def add(self, response_id: str, stored: Stored) -> bool:
        """Keep a response, and evict others to make room. Return False if it is too large to keep."""
        if stored.size * _MIN_ENTRIES > self._max_bytes:
            return False
        with self._lock:
            self._entries[response_id] = stored
            self._bytes += stored.size
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1].size
        return True

    def get(self, response_id: str, param: str | None = None) -> Stored:
        if (stored := self._use(response_id)) is None:
            raise _not_found(f"the response {response_id!r}", param)
        return stored

    def item(self, name: str) -> bytes:
        """Return the output item that has this `item_id`."""
        place = name.partition("_")[2]
        stored, index = self._use(f"resp_{place[:_ID_DIGITS]}"), place[_ID_DIGITS:]
        if stored is None or not (index.isdecimal() and len(index) < 10 and int(index) < len(stored.output)):
            raise _not_found(f"the item {name!r}", "input")
        return stored.output[int(index)]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._bytes -= self.get(response_id).size
            del self._entries[response_id]

    def _use(self, response_id: str) -> Stored | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)


def _not_found(what: str, param: str | None) -> RequestError:
    causes = "it was not stored, was deleted, or did not fit in --response-store-mb"
    return RequestError(f"{what} was not found: {causes}", param, 404)
