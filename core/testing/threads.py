"""Ranks as threads of one process, which start far faster than processes.

The ranks take turns, each running until its next collective: threads that compete for the GIL waste more time than they
work.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations
from queue import SimpleQueue
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any, TypeVar

import torch
from torch import Tensor

from core.layers.groups import Group

_Result = TypeVar("_Result")
_TIMEOUT_S = 600
"""How long a rank waits for the turns of all the others, so that a deadlock fails a test instead of hanging it."""


@dataclass(slots=True)
class _Shared:
    """What the threads of one group share."""

    barrier: Barrier
    board: list[Any]
    """A slot for each rank's part in a collective."""
    mail: dict[tuple[int, int], SimpleQueue[Tensor | None]]
    """The tensors on their way, by sender and receiver. None says that a rank has failed."""

    @classmethod
    def among(cls, size: int) -> "_Shared":
        mail = {pair: SimpleQueue[Tensor | None]() for pair in permutations(range(size), 2)}
        return cls(Barrier(size, timeout=_TIMEOUT_S), [None] * size, mail)

    def abort(self) -> None:
        self.barrier.abort()
        for queue in self.mail.values():
            queue.put(None)


class ThreadGroup(Group):
    """One rank's view of a group of threads."""

    def __init__(self, rank: int, shared: _Shared, turn: Lock) -> None:
        self.rank, self.size, self._shared = rank, len(shared.board), shared
        self._turn = turn
        """The lock that the one running rank holds."""

    def exchange(self, kind: str, x: Tensor) -> Tensor:
        """Return every rank's tensor, stacked. Fails unless all are in the same kind of collective."""
        return torch.stack(self._post((kind, x.shape), x.clone()))

    def send(self, x: Tensor, rank: int) -> Callable[[], None]:
        self._shared.mail[self.rank, rank].put(x.clone())
        return lambda: None

    def receive(self, x: Tensor, rank: int) -> None:
        with self._waiting():
            sent = self._shared.mail[rank, self.rank].get(timeout=_TIMEOUT_S)
        if sent is None:
            raise BrokenBarrierError
        assert (sent.shape, sent.dtype) == (x.shape, x.dtype), "the ranks are out of step"
        x.copy_(sent)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.copy_(self.exchange("all_reduce", x).sum(dim=0))

    def all_gather(self, x: Tensor) -> Tensor:
        return self.exchange("all_gather", x).flatten(0, 1)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.exchange("reduce_scatter", x).sum(dim=0).chunk(self.size)[self.rank]

    def all_to_all(self, x: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None) -> Tensor:
        equal = [len(x) // self.size] * self.size
        posts = self._post(("all_to_all", x.dtype, x.shape[1:]), x.clone().split_with_sizes(list(sent or equal)))
        own = [pieces[self.rank] for pieces in posts]
        assert list(map(len, own)) == list(received or equal), "a rank was sent other numbers of rows than it expected"
        return torch.cat(own)

    def _post(self, call: tuple[object, ...], value: Any) -> list[Any]:
        """Return every rank's value. Fails unless all describe their `call` alike."""
        self._shared.board[self.rank] = call, value
        with self._waiting():
            self._shared.barrier.wait()
            posts = list(self._shared.board)
            self._shared.barrier.wait()
        assert {each for each, _ in posts} == {call}, "the ranks are out of step"
        return [each for _, each in posts]

    def broadcast(self, x: Tensor) -> Tensor:
        return x.copy_(self.exchange("broadcast", x)[0])

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()


class Threads:
    """Makes the groups of some ranks, and runs the ranks."""

    def __init__(self) -> None:
        self._turn = Lock()
        """The lock that the one running rank holds."""
        self._groups: list[_Shared] = []

    def group(self, size: int) -> list[ThreadGroup]:
        """Return a new group, as each of its ranks sees it."""
        self._groups.append(shared := _Shared.among(size))
        return [ThreadGroup(rank, shared, self._turn) for rank in range(size)]

    def run(self, work: Callable[[int], _Result], ranks: int) -> list[_Result]:
        """Return `work(rank)` for each rank. If one fails, those that wait for it are stopped."""

        def in_turn(rank: int) -> _Result:
            try:
                with self._turn:
                    return work(rank)
            except BaseException:
                for each in self._groups:
                    each.abort()
                raise

        with ThreadPoolExecutor(ranks) as pool:
            futures = [pool.submit(in_turn, rank) for rank in range(ranks)]
        # Raise the error of the rank that failed, rather than that of a rank that was waiting for it.
        for future in sorted(futures, key=lambda each: isinstance(each.exception(), BrokenBarrierError)):
            future.result()
        return [future.result() for future in futures]
