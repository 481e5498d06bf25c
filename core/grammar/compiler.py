"""Compiles a request's JSON schema, regex, EBNF or tools to a grammar that llguidance is known to accept."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from core.api.chat.lark import ANSWER
from core.errors import RequestError
from core.messages.sampling_params import MAX_GRAMMAR_LENGTH, SamplingParams
from core.utils.cancellation import check_cancelled, interrupted_by

_TIMEOUT_S = 30
_CACHE_SIZE = 64
_MAX_IDLE = 4


@dataclass(frozen=True, slots=True)
class Constraint:
    """An uncompiled description of what a request's output must match."""

    answer: tuple[str, str] | None
    """The constraint on the answer, if any: its kind (`json_schema`, `regex` or `ebnf`) and its source text."""
    frame: str = f"start: {ANSWER}"
    """The Lark grammar of the whole reply, which may allow reasoning before the answer, or tool calls instead of it."""
    functions: tuple[tuple[str, str], ...] = ()
    """The (name, schema) of each function in `frame`, so that an error can name the one at fault."""

    @classmethod
    def of(cls, params: SamplingParams) -> "Constraint | None":
        """Return the constraint that `params` puts on a plain completion (no reasoning or tool calls), or None."""
        return cls(params.grammar) if params.grammar else None

    @property
    def param(self) -> str:
        """The request field that an error about this constraint names."""
        return self.answer[0] if self.answer else "tools"


class Compiler:
    """Compiles and validates grammars in subprocesses, and caches the results.

    A subprocess is needed because llguidance recurses through a schema's references, and a long enough chain overflows
    its stack. This class is safe to use from several threads, each of which gets its own subprocess.
    Cancelling a thread's work kills that subprocess.
    """

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._busy: set[subprocess.Popen[str]] = set()
        self._closed = False
        self._cache: OrderedDict[Constraint, str] = OrderedDict()
        self._cache_lock = threading.Lock()
        weakref.finalize(self, _end_all, self._idle)

    def cached(self, constraint: Constraint) -> str | None:
        """Return a constraint's grammar if it has been compiled recently, or else None. This never waits."""
        with self._cache_lock:
            if grammar := self._cache.get(constraint):
                self._cache.move_to_end(constraint)
        return grammar

    def compile(self, constraint: Constraint) -> str:
        """Compile a `Constraint` to a grammar in llguidance's JSON form, or raise `RequestError`."""
        grammar = self.cached(constraint) or self._compile(constraint)
        with self._cache_lock:
            self._cache[constraint] = grammar
            if len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
        return grammar

    def close(self) -> None:
        """Make running and future compilations fail, so that no subprocess outlives the server."""
        self._closed = True
        for process in self._busy.copy():
            process.kill()

    def _compile(self, constraint: Constraint) -> str:
        if len(constraint.frame) > MAX_GRAMMAR_LENGTH:
            raise RequestError(f"tools are too large to enforce: over {MAX_GRAMMAR_LENGTH:,} characters", "tools")
        grammar, problem = self._try(constraint, constraint.param)
        if not problem:
            return grammar
        for name, schema in constraint.functions:
            if own := self._try(Constraint(("json_schema", schema)), "tools")[1]:
                raise RequestError(f"the parameters of {name} cannot be enforced: {own}", "tools")
        raise RequestError(f"{constraint.param} cannot be enforced: {problem}", constraint.param)

    def _try(self, constraint: Constraint, param: str) -> tuple[str, str | None]:
        """Compile a constraint in a subprocess. Return the grammar, and llguidance's error message or None."""
        check_cancelled()
        if self._closed:
            raise RequestError("structured output has been shut down", status=503)
        process = self._take()
        assert process.stdin is not None and process.stdout is not None
        self._busy.add(process)
        if self._closed:
            process.kill()
        with interrupted_by(process.kill):
            with suppress(BrokenPipeError):
                print(json.dumps([constraint.frame, constraint.answer]), file=process.stdin, flush=True)
            line = process.stdout.readline()
        self._busy.remove(process)
        try:
            check_cancelled()
        except CancelledError:
            _end_all([process])  # It may have answered just before it was killed, so it must not be used again.
            raise
        if not line:
            process.communicate()
            if process.returncode > 0:
                raise RequestError("structured output cannot start; the server's log has the cause", status=500)
            slow = process.returncode == -signal.SIGALRM
            cause = f"it takes over {_TIMEOUT_S} s to compile" if slow else "it is nested too deeply, or too large"
            raise RequestError(f"{param} cannot be enforced: {cause}", param)
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(process)
        else:
            process.communicate()
        return msgspec.json.decode(line, type=tuple[str, str | None])

    def _take(self) -> "subprocess.Popen[str]":
        """Return an idle subprocess that is still alive, or start a new one."""
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                process.communicate()
            return process
        command = [sys.executable, "-P", "-m", "core.grammar.trial", str(_TIMEOUT_S)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _end_all(processes: list["subprocess.Popen[str]"]) -> None:
    for process in processes:
        process.kill()
        with suppress(BrokenPipeError):
            process.communicate()
