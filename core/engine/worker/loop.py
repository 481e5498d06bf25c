"""The engine's main loop: schedule a step, launch it, and commit the step before it."""

from collections import deque
from dataclasses import replace

import torch

from core.engine.disaggregation.transfers import Transfers
from core.engine.runner.launched import Launched, Started
from core.engine.runner.runner import Runner
from core.engine.scheduler.scheduler import Scheduler
from core.engine.speculation.draft_length import DraftLengthChooser
from core.engine.step import Step, StepResult
from core.engine.structured.constraints import Constraints
from core.engine.worker.dp_sync import sync_dp_step
from core.engine.worker.gate import Gate
from core.engine.worker.host_gate import HostGate
from core.engine.worker.training.rollouts import Rollouts
from core.layers.groups import Ranks
from core.messages import Request, Status, StepOutput, Vocabulary
from core.plan import Adapter, Plan


class EngineLoop:
    """Drives one rank's scheduler and runner. The caller adds requests, and calls `step` repeatedly."""

    def __init__(
        self, plan: Plan, scheduler: Scheduler, runner: Runner, ranks: Ranks, kv_tokens: int, rollouts: Rollouts
    ) -> None:
        self.scheduler = scheduler
        self.kv_tokens = kv_tokens
        self.ranks = ranks
        self.adapters = runner.adapters
        self._host: HostGate | None = None
        if (host := scheduler.groups.host) and runner.host_copier:
            self._host = HostGate(host.copies, runner.host_copier, ranks.attention_cpu_group)
        self.gates: list[Gate] = [self._host] if self._host else []
        self.rollouts = rollouts
        self.is_stopped = False
        """Whether `step` runs nothing, because of a pause or because the model cannot run."""
        self._held: dict[int, Request] | None = None
        """The requests, by id, that have arrived since `hold_arrivals`. None unless arrivals are being held."""
        self.transfers: Transfers | None = None
        """The KV transfers of a prefill or decode worker."""
        self._runner = runner
        self._page_size = plan.kv.page_size
        self._speculating = plan.speculation is not None
        has_experts = plan.model.experts or (plan.draft and plan.draft.model.experts)
        self._cpu_group = ranks.tp_cpu_group if has_experts and ranks.dp_group.size > 1 else None
        """The CPU group for `sync_dp_step`. It is None unless several DP-attention groups share experts."""
        self._draft_lengths: DraftLengthChooser | None = None
        if plan.speculation and plan.speculation.adaptive:
            is_chain, group = plan.speculation.need.top_k == 1, self._cpu_group or ranks.attention_cpu_group
            self._draft_lengths = DraftLengthChooser(plan.verify_limits, plan.graph_batch_sizes, is_chain, group)
        self._steps_ahead = 1 if plan.overlap else 0
        self._attention_cpu_group = ranks.attention_cpu_group
        self._launched: deque[Launched] = deque()
        self._constraints: Constraints | None = None
        """The state of structured output. `set_vocabulary` creates it, just before the first request with a grammar."""
        self._unchecked: Started | None = None
        """The newest step, until grammars have been enforced on its tokens."""

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing to do."""
        return self.is_stopped or self.is_drained

    @property
    def is_drained(self) -> bool:
        return self.scheduler.idle and all(gate.idle for gate in self.gates)

    def status(self, dp_rank: int) -> Status:
        return self.scheduler.status(dp_rank, sum(gate.held for gate in self.gates) + len(self._held or ()))

    def hold_arrivals(self, holds: bool) -> None:
        """Keep new requests from the scheduler, or pass on those that were kept."""
        if holds:
            self._held = self._held or {}
            return
        held, self._held = self._held or {}, None
        for request in held.values():
            self.add(request)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Enable structured output for this vocabulary. Call it before adding a request that has a grammar."""
        if self._constraints is None:
            self._constraints = Constraints(vocabulary, self.scheduler, self._runner, self._attention_cpu_group)
            self.gates.append(self._constraints)

    def load_adapter(self, adapter: Adapter) -> None:
        """Read a LoRA adapter into host memory. It gets a slot on the device when a request for it is admitted."""
        assert self.adapters is not None, "the frontend checks that LoRA is on"
        self.adapters.load(adapter)
        if adapter.pinned:
            self.scheduler.adapter_slots.pinned.add(adapter.id)

    def unload_adapter(self, adapter_id: int) -> None:
        assert self.adapters is not None, "the frontend checks that LoRA is on"
        self.adapters.unload(adapter_id)
        self.scheduler.adapter_slots.unload(adapter_id)

    def add(self, request: Request) -> None:
        if self._held is not None:
            self._held[request.id] = request
        elif request.grammar is None:
            self.scheduler.add(request)
        else:
            assert self._constraints is not None, "the vocabulary comes first"
            self._constraints.add(request)

    def abort(self, request_id: int) -> None:
        if self._held:
            self._held.pop(request_id, None)
        self.scheduler.abort(request_id)
        for gate in self.gates:
            gate.forget(request_id)

    @torch.inference_mode()
    def step(self) -> StepOutput | None:
        """Launch one step and finish one, and return the finished step's output, if any.

        With overlap scheduling the finished step is the previous one, so the device always has work queued. A step's
        grammar masks depend on the previous step's tokens, so they are computed here, while the device runs the step.
        """
        if self.is_stopped:
            return None
        if constraints := self._constraints:
            self._enforce_grammars(constraints)
        for gate in self.gates:
            gate.release_ready()
        step = self.scheduler.schedule()
        if self._host:
            self._host.launch()
        if step and not step.has_tokens:
            self._runner.prepare(step)
            step = None
        if padded := sync_dp_step(step, self._cpu_group, self._speculating) if self._cpu_group else step:
            self._launch(padded, is_own=step is not None)
        if constraints and not self._steps_ahead:
            self._enforce_grammars(constraints)
        if self._steps_in_flight() > (self._steps_ahead if step else 0):
            return self._finish_oldest()
        for gate in () if padded else self.gates:
            gate.wait_briefly()
        if self.transfers and not (padded or self.idle):
            self.transfers.wait_briefly()
        return None

    @torch.inference_mode()
    def settle(self) -> list[StepOutput]:
        """Finish the steps in flight without launching another, and return their outputs."""
        if self._constraints:
            self._enforce_grammars(self._constraints)
        return [self._finish_oldest() for _ in range(self._steps_in_flight())]

    def _launch(self, step: Step, is_own: bool) -> None:
        """Start a step. One that is not this rank's own only keeps it in step with other DP-attention groups."""
        if self._draft_lengths and step.decode_batch_size:
            # A token in the prompts' pass is cheaper than those of a speculative step, which reads the weights again.
            tokens = 1 if step.can_share_pass else self._draft_lengths.choose(step.decode_batch_size)
            step = replace(step, verify_tokens=tokens)
            if is_own:
                self.scheduler.note_verify_tokens(tokens)
        started = self._runner.start(step)
        if is_own and self._constraints and self._constraints.apply_to(step):
            self._unchecked = started
        elif is_own:
            self._launched.append(started.download())

    def _steps_in_flight(self) -> int:
        return len(self._launched) + bool(self._unchecked)

    def _oldest_result(self) -> StepResult:
        return self._launched.popleft().wait()

    def _enforce_grammars(self, constraints: Constraints) -> None:
        if self._unchecked:
            started, self._unchecked = self._unchecked, None
            constraints.enforce(started)
            self._launched.append(started.download())

    def _finish_oldest(self) -> StepOutput:
        result = self._oldest_result()
        if self._draft_lengths and result.verify:
            self._draft_lengths.observe(result.verify, result.counts)
        output = self.scheduler.commit(result, self._runner.sampler.faults)
        if self._constraints:
            self._constraints.advance(output)
        if self._host and not self._unchecked:  # No other step may follow for a long time.
            self._host.launch()
        return output

    @property
    def free_tokens(self) -> int:
        """The KV cache's free capacity, in tokens. Evictable pages of the prefix cache count as free."""
        return self.scheduler.pool.available * self._page_size

    @property
    def free_state_slots(self) -> int | None:
        """The slots of recurrent state that hold neither a request nor a snapshot, or None if the model has none."""
        states = self.scheduler.groups.states
        return len(states.free) if states else None

    def flush_cache(self) -> bool:
        """Empty the prefix cache, unless a request holds KV or is about to. Returns whether that was done."""
        if can_flush := self.scheduler.idle or (self.is_stopped and not self.scheduler.has_running):
            self.scheduler.groups.flush()
        return can_flush
