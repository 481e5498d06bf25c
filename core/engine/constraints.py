"""The requests that have a grammar. Each rank follows them by itself, and comes to the same masks."""

from collections import OrderedDict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING

import numpy as np

from core.engine.launched import Started
from core.engine.redraw import guesses_of, redraw
from core.engine.runner import Runner
from core.engine.scheduler import Scheduler
from core.engine.step import Step
from core.engine.transfer import upload
from core.layers.groups import Group
from core.messages import Details, Request, StepOutput, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_REMEMBERED = 32
_NAP_S = 0.002


class Constraints:
    def __init__(self, vocabulary: Vocabulary, scheduler: Scheduler, runner: Runner, group: Group) -> None:
        """`group` is the ranks that run the same requests."""
        from core.grammar.masks import Masks

        self._masks = Masks(vocabulary)
        self._scheduler = scheduler
        self._runner = runner
        self._group = group
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()
        self._compiling: dict[str, Future[LLMatcher]] = {}
        self._held: dict[int, Request] = {}
        """They reach the scheduler once their grammar has been compiled, by another thread."""

    @property
    def idle(self) -> bool:
        return not self._compiling

    def add(self, request: Request) -> None:
        grammar = request.grammar
        assert grammar is not None
        if grammar in self._compiled:
            self._compiled.move_to_end(grammar)
            self._masks.start(request.id, self._compiled[grammar])
            self._scheduler.add(request)
            return
        self._held[request.id] = request
        if grammar not in self._compiling:
            self._compiling[grammar] = self._masks.compile(grammar)

    def forget(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self._masks.forget(request_id)

    def release_compiled(self) -> None:
        for grammar in self._ready_everywhere():
            self._compiled[grammar] = self._compiling.pop(grammar).result()
            for request in [each for each in self._held.values() if each.grammar == grammar]:
                self.add(self._held.pop(request.id))
            if len(self._compiled) > _REMEMBERED:
                self._compiled.popitem(last=False)

    def nap(self) -> None:
        """For an engine that has nothing to do but wait for a grammar."""
        wait(self._compiling.values(), _NAP_S, FIRST_COMPLETED)

    def apply_to(self, step: Step) -> bool:
        return bool(self._masks) and any(each in self._masks for each in self._scheduler.request_ids(step.sampled_rows))

    def enforce(self, started: Started) -> None:
        """Every step before this one must have been committed."""
        for part in started.parts:
            ids = self._scheduler.request_ids(part.step.sampled_rows[: len(part.tokens)])
            if len(chosen := np.flatnonzero([each in self._masks for each in ids]).astype(np.int32)):
                masks = self._masks.along([ids[index] for index in chosen], guesses_of(part, chosen))
                redraw(part, chosen, masks, self._runner.sampler, self._runner.sequences)

    def advance(self, output: StepOutput) -> None:
        """Take in a committed step. A request whose grammar has failed is aborted, and `output` says so."""
        if not self._masks:
            return
        for request_id in [each for each in output.tokens if each in self._masks]:
            if problem := self._masks.advance(request_id, output.tokens[request_id]):
                del output.tokens[request_id]
                failure = f"the grammar is too complex to follow: {problem}"
                output.details[request_id] = Details(finish_reason="abort", failure=failure)
                self._scheduler.abort(request_id)
            if (details := output.details.get(request_id)) and details.finish_reason:
                self._masks.forget(request_id)

    def _ready_everywhere(self) -> list[str]:
        """Ranks finish compiling at different times, and must admit a request in the same step."""
        ready = [future.done() for future in self._compiling.values()]
        if ready and self._group.size > 1:
            own = upload(np.array([ready], np.int32), self._runner.sequences.lengths.device)
            ready = self._group.all_gather(own).all(dim=0).tolist()
        return [grammar for grammar, done in zip(self._compiling, ready, strict=True) if done]
