"""Compiles and checks candidates in worker processes: compiling dominates tuning time, and a kernel may crash."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Protocol

from core.tuning.trials import described


class Checked(Protocol):
    """A trial, as the workers see it. Its length is the number of its results."""

    def __len__(self) -> int: ...

    def faults(self) -> list[str | None]: ...


class Workers:
    """A pool of processes that check trials. It is restarted after a failure."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._pool = _pool(jobs)

    def faults(self, trials: Sequence[Checked]) -> list[list[str | None]]:
        """Check trials in parallel, and return an error message or None for each choice of each trial.

        Trials can exhaust each other's memory, and one crash fails them all. Failed trials are therefore retried in
        halves, and only one that fails alone is blamed.
        """
        futures = {index: self._pool.submit(each.faults) for index, each in enumerate(trials)}
        errors = {index: error for index, each in futures.items() if (error := each.exception())}
        found = {index: each.result() for index, each in futures.items() if index not in errors}
        if errors:
            self.close()  # After an illegal memory access, a process can no longer use its GPU.
            self._pool = _pool(self._jobs)
            if len(trials) == 1:
                return [[described(errors[0])] * len(trials[0])]
        for half in filter(None, [list(errors)[::2], list(errors)[1::2]]):
            found.update(zip(half, self.faults([trials[index] for index in half]), strict=True))
        return [found[index] for index in futures]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _pool(jobs: int) -> Executor:
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
