from collections import deque

import torch

from core.engine.launched import Launched
from core.engine.runner import Runner
from core.engine.scheduler import Scheduler
from core.engine.speculation.tally import AcceptanceLog
from core.engine.step import Step
from core.messages import StepOutput
from core.plan import Plan


class EngineLoop:
    def __init__(self, plan: Plan, scheduler: Scheduler, runner: Runner, kv_tokens: int) -> None:
        self.scheduler = scheduler
        self.kv_tokens = kv_tokens
        self._runner = runner
        self._steps_ahead = 1 if plan.overlap else 0
        self._acceptance = AcceptanceLog() if plan.speculation else None
        self._launched: deque[tuple[Step, Launched]] = deque()

    @torch.inference_mode()
    def step(self) -> StepOutput | None:
        """Start a step, and finish one. With overlap it is the one before, so the device never runs dry."""
        if step := self.scheduler.schedule():
            self._launched.append((step, self._runner.launch(step)))
        if len(self._launched) <= (self._steps_ahead if step else 0):
            return None
        oldest, launched = self._launched.popleft()
        result = launched.wait()
        if self._acceptance:
            self._acceptance.add(result.counts[: len(oldest.decode_rows)])
        return self.scheduler.commit(result)

    def flush_cache(self) -> bool:
        if self.scheduler.idle:
            self.scheduler.pool.flush()
        return self.scheduler.idle
