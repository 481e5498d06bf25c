"""The scheduler's stateful test with a host tier, whose simulated copies run as late as their waits allow."""

import random
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run
from msgspec.structs import replace

from core.engine.cache import copy_queue, host_tier
from core.engine.cache.copy_queue import CopyQueue
from core.engine.cache.host_tier import HostTier
from core.engine.scheduler.scheduler import Scheduler
from core.engine.worker.host_gate import HostGate
from core.layers.groups import Group
from core.plan import HostPlan
from tests.engine.scheduler.test_ownership import Serving, listed
from tests.support.simulation import CONTEXT, EAGLE, NAN, PAGE, ROWS, Device, make_plan, make_request


class LateCopier:
    """Two streams of copies. A copy runs only when something waits for it, or by chance when it is polled."""

    def __init__(self, device, rng, seen, chance=0.1):
        self.memory = {"full": device.cache, "sliding": device.digests, "state": device.states and device.states.states}
        self.host, self.streams = {}, {True: deque(), False: deque()}
        self.rng, self.seen, self.chance = rng, seen, chance

    def start(self, copy, after):
        self.streams[copy.to_host].append(event := {"copy": copy, "after": after, "done": False})
        self.seen.update(f"{'wrote' if copy.to_host else 'loaded'} {group}" for group in copy.device)
        self.seen["copy waited"] += bool(after)
        return event

    def is_done(self, event):
        if self.rng.random() < self.chance:
            self.finish(event)
        return event["done"]

    def hold_steps(self, event):
        self.seen["step waited"] += not event["done"]
        self.finish(event)

    def finish(self, event):
        while not event["done"]:
            first = self.streams[event["copy"].to_host].popleft()
            for other in first["after"]:
                self.finish(other)
            copy, first["done"] = first["copy"], True
            for group, memory in self.memory.items():
                for row, host_row in zip(copy.device.get(group, ()), copy.host.get(group, ()), strict=True):
                    if copy.to_host:
                        self.host[group, host_row] = list(memory[row])
                    else:
                        memory[row] = self.host[group, host_row]


def with_tier(plan, pages, write_back):
    sizes = {"pages": pages, "swa_pages": max(pages // 2, 4), "state_slots": pages // 4, "size": 0, "staging_bytes": 0}
    plan.kv = replace(plan.kv, host=HostPlan(**sizes, write_back=write_back))
    return plan


def gated(scheduler, copier):
    """Make `schedule` poll and launch copies, as the engine's loop does around it."""
    gate, schedule = HostGate(scheduler.groups.host.copies, copier, Group()), scheduler.schedule

    def around():
        gate.release_ready()
        step = schedule()
        gate.launch()
        return step

    scheduler.schedule = around


class ServingWithTier(Serving):
    @initialize(
        width=st.sampled_from([1, 3]),
        sliding_ratio=st.sampled_from([None, 0.7]),
        state_slots=st.sampled_from([None, None, 2, ROWS + 6]),
        pages=st.integers(11, 16),
        host_pages=st.sampled_from([40, 14, 6]),
        write_back=st.booleans(),
        keyed_by_pairs=st.booleans(),
        luck=st.integers(0, 99),
    )
    def start(self, width, sliding_ratio, state_slots, pages, host_pages, write_back, keyed_by_pairs, luck):
        self.plan = with_tier(make_plan(width, True, sliding_ratio, state_slots), host_pages, write_back)
        self.plan.draft = EAGLE if keyed_by_pairs else None
        self.pages, self.swa_page_count = pages, self.plan.kv.group_pages(pages)[-1]
        self.scheduler, self.device = Scheduler(self.plan, pages), Device(self.plan, pages, random.Random(luck))
        gated(self.scheduler, LateCopier(self.device, random.Random(luck), self.seen))

    @rule()
    def evict_from_the_device(self):
        self.scheduler.groups.host.write_ahead(self.pages)
        self.scheduler.pool.flush()

    @precondition(lambda self: self.requests)
    @rule(choice=st.integers(0, 99), steps=st.integers(0, 24))
    def come_back(self, choice, steps):
        """Send an earlier conversation's next turn, once the device has lost it."""
        self.step(steps, ahead=1)
        self.evict_from_the_device()
        earlier = self.requests[choice % len(self.requests)]
        history = (earlier.prompt + self.tokens[earlier.id])[: CONTEXT - 4]
        self.arrive(history, [(len(history), [1], 0.5, [], earlier.cache_salt, None)])
        self.step(2, ahead=1)

    def flush(self):
        self.scheduler.groups.flush()
        assert not self.scheduler.groups.host.used_tokens

    @invariant()
    def each_host_page_is_free_or_evictable(self):
        tier = self.scheduler.groups.host
        pool, windows, states = tier._host.pages, tier._host.windows, tier._host.states
        cached = [page for node in pool._cache._evictable for page in node.pages]
        assert sorted(listed(pool.free) + cached) == list(range(1, pool.pages + 1))
        assert not windows or windows.available == windows.pages
        assert not states or states.available == states.slots
        self.seen["admission waited"] += tier.copies.is_loading


@pytest.fixture(autouse=True)
def some_loads_are_long(monkeypatch):
    monkeypatch.setattr(host_tier, "BRIEF_LOAD_BYTES", 2 * PAGE)


def explore(examples, *phases):
    seen = Counter()
    checks = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    limits = settings(
        max_examples=examples, stateful_step_count=30, phases=phases, report_multiple_bugs=False, **checks
    )
    run(seed(0)(lambda: ServingWithTier(seen)), settings=limits)
    return seen


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_every_request_ends_rightly_however_late_the_copies_run(examples):
    copies = {f"{way} {group}" for way in ("wrote", "loaded") for group in ("full", "sliding", "state")}
    waits = {"step waited", "copy waited", "admission waited"}
    assert (+explore(examples, Phase.generate)).keys() >= copies | waits | {"preemption", "speculation", "failure"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "planted"),
    [
        (CopyQueue, "_is_reused", lambda *_: False),
        (CopyQueue, "has_loaded", lambda *_: True),
        (copy_queue, "_cross", lambda *_: False),
    ],
)
def test_it_catches_a_missing_wait(owner, name, planted, monkeypatch):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises((AssertionError, KeyError)):
        explore(300, Phase.generate)


class Rig:
    """A scheduler with a host tier, whose copies finish only when they are waited for."""

    def __init__(self, pages=12, host_pages=40, write_back=False):
        plan, self.seen = with_tier(make_plan(), host_pages, write_back), Counter()
        self.scheduler, self.device = Scheduler(plan, pages), Device(plan, pages, random.Random(0))
        self.tier: HostTier = self.scheduler.groups.host
        self.copier, self.ids = LateCopier(self.device, random.Random(0), self.seen, chance=1), iter(range(1000))
        gated(self.scheduler, self.copier)

    def step(self):
        step = self.scheduler.schedule()
        return step and self.scheduler.commit(self.device.run(step), self.device.faults)

    def cached_tokens(self, prompt, salt=""):
        self.scheduler.add(make_request(number := next(self.ids), prompt, 1, salt=salt))
        while not (output := self.step()) or number not in output.tokens:
            pass
        return output.details[number].cached_tokens


def prompt(number):
    return np.random.default_rng(number).integers(1, 12, 4 * PAGE + 1).tolist()


def test_the_running_batch_decodes_while_a_prefix_loads():
    rig = Rig(pages=16)
    rig.cached_tokens(prompt(0))
    rig.scheduler.pool.flush()
    rig.scheduler.add(make_request(-1, [1, 2], 30))
    rig.step()
    rig.step()
    rig.copier.chance = 0
    rig.seen.clear()
    rig.scheduler.add(make_request(-2, prompt(0), 1))
    assert [list(rig.step().tokens) for _ in range(5)] == [[-1]] * 5 and not rig.seen["step waited"]
    rig.copier.chance = 1
    assert rig.step().details[-2].cached_tokens == 4 * PAGE


def test_a_prefix_comes_back_only_under_its_own_salt():
    rig = Rig()
    rig.cached_tokens(prompt(0), "ours")
    rig.scheduler.pool.flush()
    assert [rig.cached_tokens(prompt(0), salt) for salt in ("theirs", "", "ours")] == [0, 0, 4 * PAGE]


@pytest.mark.parametrize(("write_back", "hit"), [(False, 0), (True, 4 * PAGE)])
def test_under_write_back_a_tier_smaller_than_the_device_keeps_what_the_device_lost(write_back, hit):
    rig = Rig(pages=24, host_pages=16, write_back=write_back)
    rig.cached_tokens(prompt(0))
    assert bool(rig.tier.written_tokens) != write_back
    for number in range(1, 7):
        rig.cached_tokens(prompt(number))
    assert not len(rig.scheduler.pool.find(np.array(prompt(0), np.int32), ""))
    assert rig.cached_tokens(prompt(0)) == hit


def test_a_fault_drops_the_hosts_copy_of_its_prefix():
    rig = Rig()
    rig.cached_tokens(prompt(0))
    rig.scheduler.pool.flush()
    rig.step()
    rig.step()
    for row in rig.copier.host:
        rig.copier.host[row] = [NAN] * PAGE
    rig.cached_tokens(prompt(0))
    assert rig.tier.loaded_tokens == 4 * PAGE
    rig.scheduler.pool.flush()
    assert rig.cached_tokens(prompt(0)) == 0
