"""Run cases in worker processes, so that they compile in parallel and a crash fails only one case."""

import multiprocessing
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait

import torch

from core.testing.conformance.cases.design import Case, Design
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.cases.subjects import subjects_named
from core.testing.conformance.checks import runner
from core.testing.conformance.checks.runner import Outcomes, overall_status, whole


def run_in_processes(
    machine: Machine, queue: deque[Case], jobs: int, deadline: float | None
) -> Iterator[tuple[Case, Outcomes]]:
    """Run queued cases in up to `jobs` processes, and yield each with its outcomes.

    The caller may add to the queue meanwhile. Stops when it is empty, or when `time.monotonic()` reaches `deadline`.
    """
    idle: list[_Process] = []
    busy: dict[object, tuple[_Process, Case]] = {}
    try:
        while queue or busy:
            while queue and len(busy) < jobs:
                process, case = idle.pop() if idle else _Process(machine), queue.popleft()
                busy[process.connection] = process, case
                process.start(case)
            timeout = None if deadline is None else deadline - time.monotonic()
            if timeout is not None and timeout <= 0:
                return
            for connection in wait([process.connection for process, _ in busy.values()], timeout):
                process, case = busy.pop(connection)
                if overall_status(outcomes := process.finish()) == "failed":
                    process.stop()  # Its memory, or its GPU context, may be corrupted.
                else:
                    idle.append(process)
                yield case, outcomes
    finally:
        for process in [*idle, *(process for process, _ in busy.values())]:
            process.stop()


class _Process:
    """A worker process that runs one case at a time."""

    def __init__(self, machine: Machine) -> None:
        # Forking saves importing torch in each process, but CUDA does not survive a fork.
        forks = sys.platform == "linux" and not torch.cuda.is_initialized()
        context = multiprocessing.get_context("fork") if forks else multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, machine.interprets, machine.has_gpu), daemon=True)
        self._process.start()
        theirs.close()

    def start(self, case: Case) -> None:
        self.connection.send((case.design.installed.id, case.design.number, case.values))

    def finish(self) -> Outcomes:
        with suppress(EOFError, ConnectionError):
            outcomes: Outcomes = self.connection.recv()
            return outcomes
        self._process.join()
        code = self._process.exitcode or 0
        return whole("failed", f"its process ended: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def _serve(connection: Connection, interpret: bool, has_gpu: bool) -> None:
    """Run the cases that the parent sends, until the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops this process.
    torch.set_num_threads(1)
    machine, parent = Machine.find(interpret, cpu=not has_gpu), multiprocessing.parent_process()
    design = cache(lambda name, number: Design(machine, subjects_named(machine.registry, name)[0], number))
    while parent and wait([connection, parent.sentinel]) == [connection]:
        name, number, values = connection.recv()
        outcomes = runner.run(Case(design(name, number), values))
        if has_gpu and overall_status(outcomes) != "failed":
            torch.cuda.empty_cache()
        connection.send(outcomes)
