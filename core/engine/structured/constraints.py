"""Tracks the requests that have a grammar. Each rank does so independently, and computes the same masks.

Slow work moves to other threads while its request waits: compiling a grammar, and, after a step whose masks took too
long, computing those requests' masks until they prove quick. Ranks measure different times, so they vote on these
decisions, which keeps their schedules identical.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from core.engine.runner.launched import Sampled, Started
from core.engine.runner.runner import Runner
from core.engine.scheduler.scheduler import Scheduler
from core.engine.step import Step
from core.engine.structured.resample import draft_tokens_of, resample
from core.layers.groups import Group
from core.messages import Details, Request, StepOutput, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_CACHED_GRAMMARS = 32
_BRIEF_WAIT_S = 0.002
# A step's masks may take the first budget, plus the second for each mask. Typical ones take a tenth of that.
_STEP_BUDGET_S, _MASK_BUDGET_S = 0.01, 0.0005
_QUICK_MASK_S = 0.005


class Constraints:
    """Compiles grammars, enforces them on each step, and pauses requests whose masks are slow. It is a `Gate`."""

    def __init__(self, vocabulary: Vocabulary, scheduler: Scheduler, runner: Runner, cpu_group: Group) -> None:
        """Set up for one tokenizer's vocabulary. `cpu_group` holds the ranks that run the same requests."""
        from core.grammar.masks import Masks

        self._masks = Masks(vocabulary)
        self._scheduler = scheduler
        self._runner = runner
        self._vote = cpu_group.unanimous
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()
        self._compiling: dict[str, Future[LLMatcher]] = {}
        self._held: dict[int, Request] = {}
        """The requests, by id, that wait for their grammar to compile before they go to the scheduler."""
        self._slow: set[int] = set()
        """The ids of the requests whose masks are computed on another thread."""
        self._preparing: dict[int, Future[tuple[bytes, float]]] = {}
        """The pending mask of each slow request, by id. The request is paused until its mask is ready."""

    @property
    def idle(self) -> bool:
        return not self._compiling

    @property
    def held(self) -> int:
        """The number of requests that wait for their grammar to compile."""
        return len(self._held)

    def add(self, request: Request) -> None:
        """Pass a request to the scheduler, or hold it back until its grammar has been compiled."""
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
        """Drop all grammar state of a request that has ended."""
        self._held.pop(request_id, None)
        self._slow.discard(request_id)
        self._preparing.pop(request_id, None)
        self._masks.forget(request_id)

    def release_ready(self) -> None:
        """Resume the requests whose grammar, or next mask, is now ready on every rank."""
        for grammar in list(compress(self._compiling, self._vote([f.done() for f in self._compiling.values()]))):
            self._compiled[grammar] = self._compiling.pop(grammar).result()
            for request in [each for each in self._held.values() if each.grammar == grammar]:
                self.add(self._held.pop(request.id))
            if len(self._compiled) > _MAX_CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        ready = list(compress(self._preparing, self._vote([f.done() for f in self._preparing.values()])))
        quick = self._vote([self._preparing.pop(each).result()[1] < _QUICK_MASK_S for each in ready])
        self._slow.difference_update(compress(ready, quick))
        for request_id in ready:
            self._scheduler.pause(request_id, False)

    def wait_briefly(self) -> None:
        """Wait a moment for a grammar or a mask, so that an engine with nothing else to do does not spin."""
        futures: list[Future[Any]] = [*self._compiling.values(), *self._preparing.values()]
        wait(futures, _BRIEF_WAIT_S, FIRST_COMPLETED)

    def apply_to(self, step: Step) -> bool:
        """Whether any request that the step samples has a grammar."""
        return bool(self._masks) and any(each in self._masks for each in self._scheduler.request_ids(step.sampled_rows))

    def enforce(self, started: Started) -> None:
        """Resample a step's tokens under their grammars' masks.

        Every earlier step must have been committed, and no later one scheduled.
        """
        for ids, in_time in self.mask(started):
            self.pause_slow(ids, all(self._vote([in_time])))

    def mask(self, started: Started) -> Iterator[tuple[list[int], bool]]:
        """Resample each part of a step that has grammars. Yields their requests' ids, and whether masks were in time.

        A pipeline stage that does not sample computes the masks too, since that is what finds a grammar too complex.
        """
        for part in started.parts:
            ids = self._scheduler.request_ids(part.step.sampled_rows[: len(part.tokens)])
            if chosen := [index for index, each in enumerate(ids) if each in self._masks]:
                constrained = [ids[index] for index in chosen]
                yield constrained, self._mask(part, chosen, constrained)

    def pause_slow(self, ids: list[int], in_time: bool) -> None:
        """Pause the slow ones of a step's requests until their next mask is ready. All ranks must pass the same."""
        if not in_time:  # Timing each one alone will show which was slow.
            self._slow.update(each for each in ids if each in self._masks)
        for request_id in self._slow.intersection(ids):
            self._preparing.pop(request_id, None)  # A mask is still pending if a preemption ended the pause.
            self._scheduler.pause(request_id, True)

    def advance(self, output: StepOutput) -> None:
        """Advance each grammar by a committed step's tokens. If one fails, abort its request and say so in `output`."""
        if not self._masks:
            return
        for request_id in [each for each, details in output.details.items() if details.failure]:
            self.forget(request_id)
        for request_id in [each for each in output.tokens if each in self._masks]:
            if problem := self._masks.advance(request_id, output.tokens[request_id]):
                del output.tokens[request_id]
                failure = f"the grammar is too complex to follow: {problem}"
                output.details[request_id] = Details(finish_reason="abort", failure=failure)
                self._scheduler.abort(request_id)
            if (details := output.details.get(request_id)) and details.finish_reason:
                self.forget(request_id)
            elif request_id in self._slow:
                self._preparing[request_id] = self._masks.prepare(request_id)

    def _mask(self, part: Sampled, chosen: list[int], ids: list[int]) -> bool:
        drafted = zip(ids, draft_tokens_of(part, chosen), strict=True)
        paths = [[] if self._masks.has_prepared(request_id) else path for request_id, path in drafted]
        start = time.perf_counter()
        masks = self._masks.bitmasks(ids, paths)
        spare = _STEP_BUDGET_S + _MASK_BUDGET_S * (len(paths) + sum(map(len, paths))) - (time.perf_counter() - start)
        if (runner := self._runner).samples:
            counts = resample(part, np.array(chosen, np.int32), paths, masks, runner.sampler, runner.sequences)
            runner.note_resampled(part.step.sampled_rows[chosen], counts)
        return spare > 0
