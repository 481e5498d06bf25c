from collections import deque

import torch

from core.engine.launched import Launched
from core.engine.peers import keep_in_step
from core.engine.runner import Runner
from core.engine.scheduler import Scheduler
from core.engine.speculation.tally import AcceptanceLog
from core.engine.step import Step
from core.layers.groups import Ranks
from core.messages import StepOutput
from core.plan import Plan


class EngineLoop:
    def __init__(self, plan: Plan, scheduler: Scheduler, runner: Runner, ranks: Ranks, kv_tokens: int) -> None:
        self.scheduler = scheduler
        self.kv_tokens = kv_tokens
        self._runner = runner
        self._page_size = plan.kv.page_size
        self._speculating = plan.speculation is not None
        has_experts = plan.model.experts or (plan.draft and plan.draft.model.experts)
        self._hosts = ranks.hosts if has_experts and ranks.peers.size > 1 else None
        """Only where attention groups must keep in step."""
        self._steps_ahead = 1 if plan.overlap else 0
        self._acceptance = AcceptanceLog() if plan.speculation else None
        self._launched: deque[tuple[Step, Launched]] = deque()

    @torch.inference_mode()
    def step(self) -> StepOutput | None:
        """Start a step, and finish one. With overlap it is the one before, so the device never runs dry."""
        step = self.scheduler.schedule()
        if padded := keep_in_step(step, self._hosts, self._speculating) if self._hosts else step:
            started = self._runner.launch(padded)
            self._launched += [(step, started)] if step else []
        if len(self._launched) <= (self._steps_ahead if step else 0):
            return None
        oldest, launched = self._launched.popleft()
        result = launched.wait()
        if self._acceptance:
            self._acceptance.add(result.counts[: len(oldest.decode_rows)])
        return self.scheduler.commit(result)

    @property
    def free_tokens(self) -> int:
        """Those that are only cached count as free."""
        return self.scheduler.pool.available * self._page_size

    def flush_cache(self) -> bool:
        if self.scheduler.idle:
            self.scheduler.pool.flush()
        return self.scheduler.idle
