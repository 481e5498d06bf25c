from collections import deque

import torch

from core.engine.runner.launched import Launched, Started
from core.engine.runner.runner import Runner
from core.engine.scheduler.scheduler import Scheduler
from core.engine.structured.constraints import Constraints
from core.engine.worker.dp_sync import keep_in_step
from core.layers.groups import Ranks
from core.messages import Request, Status, StepOutput, Vocabulary
from core.plan import Plan


class EngineLoop:
    def __init__(self, plan: Plan, scheduler: Scheduler, runner: Runner, ranks: Ranks, kv_tokens: int) -> None:
        self.scheduler = scheduler
        self.kv_tokens = kv_tokens
        self._runner = runner
        self._page_size = plan.kv.page_size
        self._speculating = plan.speculation is not None
        has_experts = plan.model.experts or (plan.draft and plan.draft.model.experts)
        self._cpu_group = ranks.cpu_group if has_experts and ranks.dp_group.size > 1 else None
        """Only where attention groups must keep in step."""
        self._steps_ahead = 1 if plan.overlap else 0
        self._attention_hosts = ranks.attention_cpu_group
        self._launched: deque[Launched] = deque()
        self._constraints: Constraints | None = None
        """Made when the first request with a grammar is about to come."""
        self._unchecked: Started | None = None
        """The newest step, while its tokens have yet to be held to their grammars."""

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and (self._constraints is None or self._constraints.idle)

    def status(self, dp_rank: int) -> Status:
        return self.scheduler.status(dp_rank, self._constraints.held if self._constraints else 0)

    def learn(self, vocabulary: Vocabulary) -> None:
        if self._constraints is None:
            self._constraints = Constraints(vocabulary, self.scheduler, self._runner, self._attention_hosts)

    def add(self, request: Request) -> None:
        if request.grammar is None:
            self.scheduler.add(request)
        else:
            assert self._constraints is not None, "the vocabulary comes first"
            self._constraints.add(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        if self._constraints:
            self._constraints.forget(request_id)

    @torch.inference_mode()
    def step(self) -> StepOutput | None:
        """Start a step, and finish one. With overlap it is the one before, so the device never runs dry.

        A step's masks depend on the tokens of the step before. They are made here, while the device runs the step.
        """
        if constraints := self._constraints:
            self._check_newest(constraints)
            constraints.release_ready()
        step = self.scheduler.schedule()
        if padded := keep_in_step(step, self._cpu_group, self._speculating) if self._cpu_group else step:
            started = self._runner.start(padded)
            if step and constraints and constraints.apply_to(step):
                self._unchecked = started
            elif step:
                self._launched.append(started.download())
        if constraints and not self._steps_ahead:
            self._check_newest(constraints)
        if len(self._launched) + bool(self._unchecked) > (self._steps_ahead if step else 0):
            return self._finish_oldest()
        if constraints and not padded:
            constraints.nap()
        return None

    def _check_newest(self, constraints: Constraints) -> None:
        if self._unchecked:
            started, self._unchecked = self._unchecked, None
            constraints.enforce(started)
            self._launched.append(started.download())

    def _finish_oldest(self) -> StepOutput:
        output = self.scheduler.commit(self._launched.popleft().wait(), self._runner.sampler.faults)
        if self._constraints:
            self._constraints.advance(output)
        return output

    @property
    def free_tokens(self) -> int:
        """Those that are only cached count as free."""
        return self.scheduler.pool.available * self._page_size

    def flush_cache(self) -> bool:
        if self.scheduler.idle:
            self.scheduler.pool.flush()
        return self.scheduler.idle
