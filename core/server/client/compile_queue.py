"""Compiles the grammars of HTTP requests: each one once, and only while some client still waits for it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from core.grammar.compiler import Constraint
from core.server.client.threads import TimedPools

# Each compilation takes a subprocess and a core. Ordinary grammars take milliseconds, once the subprocess has started.
_QUICK_THREADS, _SLOW_THREADS, _QUICK_S = 8, 2, 1.0

Compiled = TypeVar("Compiled")


@dataclass(slots=True)
class _Compilation(Generic[Compiled]):
    task: asyncio.Task[Compiled]
    clients: int = 0


class CompileQueue(Generic[Compiled]):
    """Shares a compilation among the requests that have the same constraint, and cancels it when the last has gone."""

    def __init__(self, compile_now: Callable[[Constraint], Compiled]) -> None:
        self._compile_now = compile_now
        self._pools = TimedPools(_QUICK_THREADS, _SLOW_THREADS, _QUICK_S)
        self._pending: dict[Constraint, _Compilation[Compiled]] = {}

    async def compile(self, constraint: Constraint) -> Compiled:
        if constraint not in self._pending:
            task = asyncio.create_task(self._pools.run(lambda: self._compile_now(constraint)))
            self._pending[constraint] = _Compilation(task)
        compilation = self._pending[constraint]
        compilation.clients += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.clients -= 1
            if not compilation.clients:
                self._pending.pop(constraint).task.cancel()
