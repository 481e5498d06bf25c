"""Drives one rank's engine loop through requests and control operations."""

from collections import defaultdict

import torch
from msgspec.structs import replace

from core.engine.worker.control import apply
from core.messages.control import Flush
from core.messages.rollouts import Continue, Pause, ReleaseMemory, ResumeMemory
from core.text.generation import Generation
from tests.engine.combinations.traffic import FIRST_TURNS, Asked, next_turns, vocabulary

_MOST_STEPS = 3000


class Rank:
    """Its methods return `(asked, output, the weights' version for each token)` for each request."""

    def __init__(self, plan, loop, updates):
        """`updates` has `Subject.update` for each version."""
        self.loop, self.has_new_weights = loop, False
        self._plan, self._updates, self._version = plan, updates, 0
        self._generations, self._versions = {}, defaultdict(list)
        loop.set_vocabulary(vocabulary(plan))

    @torch.inference_mode()
    def serve(self, asked, events):
        """Serve this DP-attention group's requests and their next turns. `events` has an operation for some steps."""
        loop, last = self.loop, max([*events, *(each.abort_step or each.step for each in asked)])
        first = self._run(asked[loop.ranks.dp_group.rank :: self._plan.layout.attention_dp], events, last)
        if host := loop.scheduler.groups.host:  # Leave the prefixes only on the host.
            host.write_ahead(loop.scheduler.pool.pages)
            loop._host.launch()
            loop.scheduler.pool.flush()
        answered = first + self._run(next_turns(self._plan, first), {}, FIRST_TURNS)
        for each, output, _ in first if self._plan.deterministic and not self.has_new_weights else ():
            apply(loop, Flush())
            ((_, alone, _),) = self._run([Asked(replace(each.request, id=each.request.id + 2 * FIRST_TURNS))], {}, 0)
            assert alone.logprobs[: len(output.logprobs)] == output.logprobs, "the bits depend on the batch"
        self._assert_nothing_is_held()
        return answered

    def _run(self, asked, events, last):
        loop = self.loop
        self._generations = {each.request.id: Generation(each.request, None) for each in asked}
        for step in range(_MOST_STEPS):
            for each in asked:
                if step == each.step:
                    loop.add(each.request)
                if step == each.abort_step:
                    loop.abort(each.request.id)
            if step in events:
                for output in loop.settle():
                    self._deliver(output)
                self._control(events[step])
            if not loop.ranks.cpu_group.all_gather(torch.tensor([loop.idle])).all():
                if output := loop.step():
                    self._deliver(output)
            elif step >= last:
                return [(it, self._generations[it.request.id].take(), self._versions[it.request.id]) for it in asked]
        raise AssertionError("the engine makes no progress")

    def _deliver(self, output):
        for number in output.tokens.keys() | output.details.keys():
            self._generations[number].add(tokens := output.tokens.get(number, []), output.details.get(number))
            self._versions[number] += [self._version] * len(tokens)

    def _control(self, event):
        loop = self.loop
        apply(loop, Pause(retracts=event != "pause in place"))
        match event:
            case "flush":
                assert apply(loop, Flush()).done
            case "release":
                apply(loop, ReleaseMemory(("weights", "kv_cache"), backs_up_weights=True))
                apply(loop, ResumeMemory(("weights", "kv_cache")))
            case "lose the weights":
                apply(loop, ReleaseMemory(("weights",), backs_up_weights=False))
                apply(loop, ResumeMemory(("weights",)))
                assert not apply(loop, *self._updates[self._version]).failure
            case "update":
                self.has_new_weights, self._version = True, 1 - self._version
                assert not apply(loop, *self._updates[self._version]).failure
        assert not apply(loop, Continue()).unfit

    def _assert_nothing_is_held(self):
        loop, kv = self.loop, self._plan.kv
        flushed, scheduler = apply(loop, Flush()), loop.scheduler
        assert flushed.free_tokens == loop.kv_tokens == scheduler.pool.free.count * kv.page_size
        assert flushed.free_state_slots == (kv.state and kv.state.slots)
        assert all(each.pool.free.count == each.pool.pages for each in scheduler.groups.managers[1 : kv.groups])
        assert len(scheduler._table.free_indices) == self._plan.max_sequences and not loop.status(0).host_used_tokens
