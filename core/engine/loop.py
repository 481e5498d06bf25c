from collections import deque

import torch

from core.engine.runner import Launched, Runner
from core.engine.scheduler import Scheduler
from core.messages import StepOutput


class EngineLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool, kv_tokens: int) -> None:
        self.scheduler = scheduler
        self.kv_tokens = kv_tokens
        self._runner = runner
        self._steps_ahead = 1 if overlap else 0
        self._launched: deque[Launched] = deque()

    @torch.inference_mode()
    def step(self) -> StepOutput | None:
        """Start a step, and finish one. With overlap it is the one before, so the device never runs dry."""
        if step := self.scheduler.schedule():
            self._launched.append(self._runner.launch(step))
        if len(self._launched) > (self._steps_ahead if step else 0):
            return self.scheduler.commit(self._launched.popleft().wait())
        return None

    def flush_cache(self) -> bool:
        if self.scheduler.idle:
            self.scheduler.pool.flush()
        return self.scheduler.idle
