"""`Driver`, which runs `Engine`'s steps and control operations, and passes the output to the open requests."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import RLock

import torch
from torch import Tensor

from core.engine.worker.control import apply
from core.engine.worker.loop import EngineLoop
from core.errors import CheckpointError, CoreError, RequestError
from core.messages import StepOutput, Vocabulary
from core.messages.control import Operation, Result
from core.messages.rollouts import Condition, HoldArrivals, RolloutOperation
from core.offline.ranks import RankProcesses
from core.text.generation import Generation


class Driver:
    """Drives an engine loop in this process, or the processes of several ranks. Any thread may call it."""

    def __init__(self, loop: EngineLoop | RankProcesses | None, weight_version: str) -> None:
        """`loop` is None for a model that does not generate."""
        self.weight_version = weight_version
        self.is_paused = False
        self.unfinished: dict[int, Generation] = {}
        self.lock = RLock()
        """Hold this to keep other threads from running steps between two calls."""
        self._loop = loop
        self._absence: CoreError = RequestError("this needs a model that generates, not one that embeds")
        self._unfit: str | None = None
        self._was_interrupted = False

    @property
    def loop(self) -> EngineLoop | RankProcesses:
        if self._loop is None:
            raise self._absence
        return self._loop

    def close(self) -> None:
        with self.lock:
            if isinstance(self._loop, RankProcesses):
                self._loop.close()
            self._loop, self._absence = None, CoreError("this engine has been shut down")
            self.unfinished.clear()
        gc.collect()  # The weights and the functions that load them refer to each other.
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        with self.lock:
            self.loop.set_vocabulary(vocabulary)

    def run(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Run steps until these generations finish, yielding after each step. Other open requests advance too."""
        try:
            self.submit(generations)
            for generation in generations:
                while not generation.finished:
                    if not self.step():
                        raise RequestError("the engine is paused; call continue_generation first", status=503)
                    yield
            yield
        finally:
            self.drop(generations)

    def submit(self, generations: Sequence[Generation]) -> None:
        with self.lock:
            self.finish_steps_in_flight()
            for generation in generations:
                self.loop.add(generation.request)
                self.unfinished[generation.request.id] = generation

    def drop(self, generations: Sequence[Generation]) -> None:
        """Abort those of these generations that are still open."""
        with self.lock:
            for generation in generations:
                if self.unfinished.pop(generation.request.id, None):
                    self.loop.abort(generation.request.id)

    def step(self) -> bool:
        """Run one step, or return False if the engine is paused. Raises `RequestError` if the model cannot run."""
        with self.lock:
            if self.is_paused:
                return False
            if self._unfit:
                raise RequestError(self._unfit, status=503)
            with self._uninterrupted():
                if output := self.loop.step():
                    self._deliver(output)
            return True

    def finish_steps_in_flight(self) -> None:
        """Finish any step that overlap scheduling launched past the last output, so that the reply gets cached."""
        with self.lock:
            while not self.unfinished and not self.loop.idle:
                self.step()

    def drain(self) -> None:
        """Let the open requests finish, unless they cannot run now. Their output is kept until it is read."""
        with self.lock:
            while self.unfinished and not (self.is_paused or self._unfit):
                self.step()
            self.finish_steps_in_flight()

    def control(self, op: Operation, tensors: Mapping[str, Tensor] | None = None) -> list[Result]:
        """Run an operation on every rank. `tensors` are those of an update, for a rank in this process."""
        with self.lock, self._uninterrupted():
            if not isinstance(loop := self.loop, RankProcesses):
                self._settle()
                return [apply(loop, op, tensors)]
            try:
                return loop.control(op)
            finally:
                self._settle()

    def steer(self, op: RolloutOperation, tensors: Mapping[str, Tensor] | None = None) -> Condition:
        """Run one of a trainer's operations, and note whether the model can run afterwards."""
        with self.lock:
            try:
                condition = Condition.worst(self.control(op, tensors))
            except RequestError:
                # Another replica may have accepted the operation. This one changes nothing, and only asks.
                self._unfit = Condition.worst(self.control(HoldArrivals(False))).unfit
                raise
            self._unfit = condition.unfit
            return condition

    def _settle(self) -> None:
        for output in self.loop.settle():
            self._deliver(output)

    def _deliver(self, output: StepOutput) -> None:
        for each in output.details.values():
            each.unpack()
        for request_id in output.tokens.keys() | output.details.keys():
            if generation := self.unfinished.get(request_id):
                tokens, details = output.tokens.get(request_id, []), output.details.get(request_id)
                generation.add(tokens, details, self.weight_version, output.draft_tokens)
                if generation.finished:
                    self.drop([generation])

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Refuse all later work if this block is interrupted: the prefix cache may then hold pages never written."""
        if self._was_interrupted:
            raise CoreError("this engine was interrupted in the middle of a step; make a new one")
        try:
            yield
        except BaseException as error:
            self._was_interrupted = not isinstance(error, RequestError | CheckpointError)
            raise
