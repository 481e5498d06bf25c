"""From what a request asks for to a grammar that is known to compile."""

import json
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from core.errors import RequestError
from core.grammar.lark import ANSWER
from core.messages.sampling_params import MAX_GRAMMAR_LENGTH, SamplingParams

_PATIENCE_S = 30
_REMEMBERED = 64
_MOST_IDLE = 4


@dataclass(frozen=True, slots=True)
class Constraint:
    answer: tuple[str, str] | None
    """`json_schema`, `regex` or `ebnf`, and its text."""
    frame: str = f"start: {ANSWER}"
    """The whole reply, in Lark: it may have reasoning before the answer, or tool calls in its place."""
    functions: tuple[tuple[str, str], ...] = ()
    """The names and schemas of those in the frame, so that an error can say which is at fault."""

    @classmethod
    def of(cls, params: SamplingParams) -> "Constraint | None":
        """For a text that is nothing but the answer."""
        return cls(params.grammar) if params.grammar else None

    @property
    def param(self) -> str:
        return self.answer[0] if self.answer else "tools"


class Compiler:
    """Tries each grammar in a process apart: llguidance recurses as deep as a schema's references go, and a long
    enough chain of them overflows its stack. Safe to use from several threads, each of which takes a process.
    """

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._busy: set[subprocess.Popen[str]] = set()
        self._closed = False
        self.compile = lru_cache(_REMEMBERED)(self._compile)
        """Returns llguidance's JSON form, or raises `RequestError`."""
        weakref.finalize(self, _end_all, self._idle)

    def close(self) -> None:
        """Trials fail from now on, running ones too: Python does not exit while a thread waits for one."""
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
        """The grammar, and what llguidance has against it."""
        process = self._take()
        assert process.stdin is not None and process.stdout is not None
        self._busy.add(process)
        if self._closed:
            process.kill()
        with suppress(BrokenPipeError):
            print(json.dumps([constraint.frame, constraint.answer]), file=process.stdin, flush=True)
        line = process.stdout.readline()
        self._busy.remove(process)
        if not line:
            process.communicate()
            if process.returncode > 0:
                raise RequestError("structured output cannot start; the server's log has the cause", status=500)
            slow = process.returncode == -signal.SIGALRM
            cause = f"it takes over {_PATIENCE_S} s to compile" if slow else "it is nested too deeply, or too large"
            raise RequestError(f"{param} cannot be enforced: {cause}", param)
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(process)
        else:
            process.communicate()
        return msgspec.json.decode(line, type=tuple[str, str | None])

    def _take(self) -> "subprocess.Popen[str]":
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                process.communicate()
            return process
        command = [sys.executable, "-P", "-m", "core.grammar.trial", str(_PATIENCE_S)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _end_all(processes: list["subprocess.Popen[str]"]) -> None:
    for process in processes:
        process.kill()
        process.communicate()
