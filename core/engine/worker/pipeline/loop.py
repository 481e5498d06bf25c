"""The engine's loop in a pipeline, which keeps one step in flight for each stage.

Every rank of every stage runs the same scheduler on the same commands and results, so steps need not be sent. No stage
waits for another except to get those, or activations.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

import msgspec
import numpy as np

from core.engine.runner.launched import Launched
from core.engine.runner.runner import Runner
from core.engine.scheduler.scheduler import Scheduler
from core.engine.step import NULL_REQUEST_INDEX, Ints, Step, StepResult
from core.engine.transfer import upload_ints
from core.engine.worker.loop import EngineLoop
from core.engine.worker.pipeline.link import StageLink
from core.engine.worker.pipeline.relay import Relay
from core.engine.worker.training.rollouts import Rollouts
from core.layers.groups import Ranks
from core.messages import Logprob
from core.plan import Plan


class _Report(msgspec.Struct, array_like=True):
    """All that the last stage tells the others of a step. The first two fields follow `Step.sampled_rows`."""

    tokens: list[int]
    faults: list[int]
    logprobs: dict[int, list[Logprob]]
    prompt_logprobs: dict[int, list[Logprob]]
    masks_in_time: bool


@dataclass(slots=True)
class _InFlight:
    """A step that this stage has launched, and that is still to be committed."""

    sampled_rows: Ints
    constrained: list[int]
    """The ids of the sampled requests that have a grammar."""
    masks_in_time: bool
    launched: Launched | None
    """In the last stage, the step's results until they have been reported."""
    report: _Report | None = None


class PipelineLoop(EngineLoop):
    """Drives one rank of one pipeline stage."""

    def __init__(
        self,
        link: StageLink,
        plan: Plan,
        scheduler: Scheduler,
        runner: Runner,
        ranks: Ranks,
        kv_tokens: int,
        rollouts: Rollouts,
    ) -> None:
        super().__init__(plan, scheduler, runner, ranks, kv_tokens, rollouts)
        assert ranks.pipeline is not None
        self._steps_ahead = plan.layout.pp - 1
        self._overlap = plan.overlap
        self._link = link
        self._reports = Relay(ranks.pipeline.stages_cpu_group, source=plan.layout.pp - 1)
        self._decoder = msgspec.msgpack.Decoder(_Report)
        self._vote_in_stage = ranks.pipeline.attention_cpu_group.unanimous
        self._in_flight: deque[_InFlight] = deque()
        null = np.full(1, NULL_REQUEST_INDEX, np.int32)
        self._upload_progress(null, null, null)  # Its kernel compiles now, and not while serving.
        ranks.cpu_group.unanimous([True])  # The server is not ready until every stage has captured its graphs.

    def _launch(self, step: Step, is_own: bool) -> None:
        runner = self._runner
        if step.chunks:  # Launching many kernels can block until the activations arrive.
            self._report(len(self._in_flight))
        if not runner.samples and len(rows := step.decode_rows):
            self._upload_progress(rows, step.decode_lengths - 1, self.scheduler.last_tokens(rows))
        tokens = len(step.decode_rows) + sum(len(chunk.tokens) for chunk in step.chunks)
        self._link.receive(tokens)
        started = runner.start(step)
        self._link.send(tokens)
        if is_own:
            # A request samples in one step in flight at a time, so its grammar has already seen all its tokens.
            masked = self._constraints.mask(started) if self._constraints else iter(())
            constrained, in_time = next(masked, ([], True))
            launched = started.download() if runner.samples else None
            self._in_flight.append(_InFlight(step.sampled_rows, constrained, in_time, launched))
        # With overlap, the last stage queues its next step before it waits for this one.
        self._report(len(self._in_flight) - (is_own and self._overlap))

    def _upload_progress(self, rows: Ints, lengths: Ints, last_tokens: Ints) -> None:
        """Tell the device what sampling would have, in a stage that does not sample."""
        sequences = self._runner.sequences
        sequences.advance(*upload_ints([rows, lengths, last_tokens], sequences.page_table.device))

    def _steps_in_flight(self) -> int:
        return len(self._in_flight)

    def _oldest_result(self) -> StepResult:
        self._report(1)
        oldest = self._in_flight.popleft()
        if (report := oldest.report) is None:
            report = self._decoder.decode(self._reports.receive())
            self._runner.sampler.faults[oldest.sampled_rows] = report.faults
        if self._constraints:
            self._constraints.pause_slow(oldest.constrained, report.masks_in_time)
        tokens = np.array(report.tokens, np.int32)
        return StepResult(tokens[:, None], np.ones_like(tokens), report.logprobs, report.prompt_logprobs)

    def _report(self, count: int) -> None:
        """In the last stage, wait for the oldest `count` steps, and send the results that have not been sent."""
        for step in islice(self._in_flight, count):
            if step.launched:
                result, step.launched = step.launched.wait(), None
                step.report = _Report(
                    result.tokens[:, 0].tolist(),
                    self._runner.sampler.faults[step.sampled_rows].tolist(),
                    result.logprobs,
                    result.prompt_logprobs,
                    all(self._vote_in_stage([step.masks_in_time] if step.constrained else [])),
                )
                self._reports.send(msgspec.msgpack.encode(step.report))
