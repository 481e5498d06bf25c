"""Stateful tests: in any order of events, each page and state slot has one owner, and every request ends well."""

import random
import sys
from collections import Counter, deque

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run

from core.engine.cache.free_list import NULL_PAGE
from core.engine.cache.page_pool import PagePool
from core.engine.cache.prefix_cache import PrefixCache
from core.engine.cache.state_manager import StateManager
from core.engine.cache.state_pool import StatePool
from core.engine.cache.swa_pool import SWAPool
from core.engine.scheduler.scheduler import Scheduler
from tests.support.simulation import CONTEXT, EAGLE, PAGE, POISON, ROWS, STOP, Device, alone, make_plan, make_request

STEMS = [random.Random(number).choices(range(12), k=24) for number in range(2)]
ARRIVALS = st.tuples(
    st.sampled_from([6, 1, 9, 12, 16, 17, 24]),
    st.sampled_from([[], [POISON], [1], [2, 3], [POISON, 4]]),
    st.sampled_from([1, 0.5, 0]),
    st.sampled_from([[], [STOP]]),
    st.sampled_from(["", "", "tenant"]),
    st.sampled_from([None, None, 1, 9]),
)
PATIENCE = 4000
"""The most steps that the open requests may take to finish."""


def listed(free_list):
    return free_list._pages[: free_list.count].tolist()


def path_of(node):
    """Return the radix tree's nodes from the root, which is left out, down to `node`."""
    return [*path_of(node.parent), node] if node.parent else []


class Serving(RuleBasedStateMachine):
    """A scheduler whose pool holds little more than one full-length request, to force eviction and preemption."""

    def __init__(self, seen):
        super().__init__()
        self.seen, self.scheduler = seen, None
        self.requests, self.tokens, self.scores, self.open, self.in_flight = [], {}, {}, set(), deque()

    @initialize(
        width=st.sampled_from([1, 3]),
        sliding_ratio=st.sampled_from([None, 0.7]),
        state_slots=st.sampled_from([None, None, 2, ROWS + 1, ROWS + 6]),
        pages=st.integers(11, 16),
        caching=st.sampled_from([True, True, False]),
        keyed_by_pairs=st.booleans(),
        luck=st.integers(0, 99),
    )
    def start(self, width, sliding_ratio, state_slots, pages, caching, keyed_by_pairs, luck):
        plan = make_plan(width, caching, sliding_ratio, state_slots)
        plan.draft = EAGLE if keyed_by_pairs else None
        self.pages, self.swa_page_count = pages, plan.kv.group_pages(pages)[-1]
        self.scheduler, self.device = Scheduler(plan, pages), Device(plan, pages, random.Random(luck))
        self.plan = plan

    @rule(stem=st.sampled_from(STEMS), burst=st.lists(ARRIVALS, min_size=1, max_size=3))
    def arrive(self, stem, burst):
        for length, tail, fraction_of_room, stops, salt, scored_from in burst:
            prompt, number = stem[:length] + tail, len(self.requests)
            count = max(int(fraction_of_room * (CONTEXT - len(prompt))), 1)
            boundaries = [position for position, token in enumerate(prompt) if token == prompt[0]]
            request = make_request(number, prompt, count, stops, salt, boundaries, prompt_logprobs_from=scored_from)
            self.requests.append(request)
            self.tokens[number], self.scores[number] = [], []
            self.open.add(number)
            self.scheduler.add(self.requests[-1])

    @rule(stem=st.sampled_from(STEMS), length=st.integers(PAGE, 24), follower=ARRIVALS)
    def arrive_behind_poison(self, stem, length, follower):
        self.arrive(stem, [(length, [POISON], 0, [], "", None), follower])

    @precondition(lambda self: self.open)
    @rule(choice=st.integers(0, 9))
    def abort(self, choice):
        self.open.remove(victim := sorted(self.open)[choice % len(self.open)])
        self.scheduler.abort(victim)

    @precondition(lambda self: self.open)
    @rule(choice=st.integers(0, 9), paused=st.booleans())
    def pause(self, choice, paused):
        self.scheduler.pause(sorted(self.open)[choice % len(self.open)], paused)

    @rule(count=st.integers(1, 8), ahead=st.integers(0, 1))
    def step(self, count, ahead):
        for _ in range(count):
            if step := self.scheduler.schedule():
                self.in_flight.append(self.device.run(step))
                self.each_page_has_one_owner()
                self.note_state_changes(step)
            while len(self.in_flight) > (ahead if step else 0):
                self.take(self.scheduler.commit(self.in_flight.popleft(), self.device.faults))

    def note_state_changes(self, step):
        if changes := step.state:
            self.seen.update({"state hit": len(changes.sources), "state copy": len(changes.copies)})
            self.seen["draft snapshot"] += not changes.snapshots.keys().isdisjoint(step.decode_rows.tolist())
            self.seen["recomputed state"] += any(chunk.shared > chunk.start for chunk in step.chunks)

    @rule()
    def flush(self):
        self.scheduler.pool.flush()

    def take(self, output):
        assert output.tokens.keys() | output.details.keys() <= self.open
        for number, tokens in output.tokens.items():
            self.tokens[number] += tokens
            assert POISON not in self.requests[number].prompt
            assert self.tokens[number] == alone(self.requests[number])[: len(self.tokens[number])]
            self.seen["speculation"] += len(tokens) > 1
        for number, details in output.details.items():
            request = self.requests[number]
            self.scores[number] += details.prompt_logprobs
            assert all(each.value == -1 for each in details.prompt_logprobs)
            self.seen.update(preemption=details.preemptions, hit=details.cached_tokens, failure=details.server_fault)
            if details.cached_tokens:
                assert any(each.cache_salt == request.cache_salt for each in self.requests[:number])
            if details.finish_reason:
                self.open.remove(number)
                assert bool(details.failure) == (POISON in request.prompt)
            if details.finish_reason in ("stop", "length"):
                assert self.tokens[number] == alone(request)
                scored = request.prompt[request.params.prompt_logprobs_from or CONTEXT :]
                assert [each.token for each in self.scores[number]] == scored

    @property
    def admitted(self):
        return [*self.scheduler._running.values(), *self.scheduler._ended]

    @invariant()
    def each_page_has_one_owner(self):
        pool, table = self.scheduler.pool, self.scheduler._table
        locks = Counter(node for each in self.admitted for node in path_of(each.prefix_lock.node))
        evictable = list(pool._cache._evictable)
        owned = listed(pool.free) + [page for node in [*locks, *evictable] for page in node.pages]
        for each in self.admitted:
            locked = [page for node in path_of(each.prefix_lock.node) for page in node.pages]
            assert table.pages(each.request_index)[: each.prefix_lock.page_count].tolist() == locked
            owned += table.pages(each.request_index)[each.prefix_lock.page_count :].tolist()
            self.seen["rescue"] += each.sequence.saw_nan and POISON not in each.sequence.request.prompt
        assert sorted(owned) == list(range(1, self.pages + 1)), "a page has no owner, or two"
        assert all(node.lock_count == locks[node] for node in [*locks, *evictable]), "a node has miscounted its locks"
        assert pool.available == pool.free.count + sum(len(node.pages) for node in evictable)
        assert sorted(table.free_indices + [each.request_index for each in self.admitted]) == list(range(1, ROWS + 1))
        self.seen["eviction"] += bool(evictable) and not pool.free.count
        if self.plan.kv.sliding:
            self.each_swa_page_has_one_owner()
        if self.plan.kv.state:
            self.each_state_slot_has_one_owner()

    def each_state_slot_has_one_owner(self):
        manager = self.scheduler.groups.managers[-1]
        pool, has_snapshot = manager.pool, manager.pool.snapshots.nonzero()[0].tolist()
        running = [manager._slots[each.request_index] for each in self.admitted]
        owned = pool.free + running + pool.snapshots[has_snapshot].tolist()
        assert sorted(owned) == list(range(1, self.plan.kv.state.slots + 1)), "a state slot has no owner, or two"
        assert sorted([*pool.pending, *pool._probation, *pool._protected]) == has_snapshot
        assert sorted(pool.pending) == sorted(manager._crossing.values())
        assert set(has_snapshot).isdisjoint(listed(self.scheduler.pool.free)), "a snapshot has outlived its page"

    def each_swa_page_has_one_owner(self):
        swa, table = self.scheduler.groups.managers[1], self.scheduler._table
        swa_pages, rows = swa.pool, [each.request_index for each in self.admitted]
        locks = Counter(
            p
            for request_index in rows
            for p in table.page_table[request_index, swa._starts[request_index] : swa._stops[request_index]]
        )
        has_swa_page = (swa_pages._swa_pages != NULL_PAGE).nonzero()[0].tolist()
        assert sorted([*locks, *swa_pages._evictable]) == has_swa_page, (
            "an SWA page is neither locked nor evictable, or both"
        )
        owned = listed(swa_pages.free) + swa_pages._swa_pages[has_swa_page].tolist()
        assert sorted(owned) == list(range(1, self.swa_page_count + 1)), "an SWA page has no owner, or two"
        assert swa_pages._lock_counts.tolist() == [locks[page] for page in range(self.pages + 1)]
        assert set(has_swa_page).isdisjoint(listed(self.scheduler.pool.free))
        self.seen["sliding"] += any(swa._starts[rows])

    def drain(self):
        """Check that every open request finishes, however often it is preempted, and leaves only cached pages."""
        for number in self.open:
            self.scheduler.pause(number, False)
        for _ in range(PATIENCE):
            if self.scheduler.idle:
                break
            self.step(count=1, ahead=1)
        assert self.scheduler.idle and not self.open
        self.each_page_has_one_owner()
        status = self.scheduler.status(0, 0)
        assert (status.running, status.queued, status.used_tokens) == (0, 0, 0)
        assert status.generated_tokens == sum(map(len, self.tokens.values()))
        self.flush()
        assert not self.scheduler.pool._cache._roots
        if state := self.plan.kv.state:
            assert len(self.scheduler.groups.states.free) == state.slots, "a snapshot has outlived its page"

    def teardown(self):
        if self.scheduler and not sys.exception():
            self.drain()


def explore(*phases):
    seen = Counter()
    checks = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    limits = settings(max_examples=120, stateful_step_count=30, phases=phases, report_multiple_bugs=False, **checks)
    run(seed(0)(lambda: Serving(seen)), settings=limits)
    return seen


def test_every_page_and_state_slot_is_owned_exactly_once():
    seen = explore(Phase.generate, Phase.shrink)
    of_pages = {"preemption", "eviction", "speculation", "hit", "sliding", "failure", "rescue"}
    assert (+seen).keys() == of_pages | {"state hit", "state copy", "draft snapshot", "recomputed state"}


def losing_duplicates(extend):
    return lambda *arguments: extend(*arguments)[:0]


def freeing_cached_pages_too(release):
    def planted(pool, prefix_lock, tokens, pages):
        release(pool, prefix_lock, tokens, pages)
        if prefix_lock.page_count and pool.free.count < pool.pages:
            pool.free.put(pages[:1])

    return planted


def losing_an_swa_page(discard):
    def planted(pool, pages):
        pool._swa_pages[pages[1:2]] = NULL_PAGE
        discard(pool, pages)

    return planted


def doing_nothing(_):
    return lambda *_: None


@pytest.mark.parametrize(
    ("owner", "method", "plant", "complaint"),
    [
        (PagePool, "_extend", losing_duplicates, "no owner, or two"),
        (PagePool, "release", freeing_cached_pages_too, "no owner, or two"),
        (PrefixCache, "release", doing_nothing, "no owner, or two|miscounted"),
        (SWAPool, "discard", losing_an_swa_page, "SWA page is neither|SWA page has no owner"),
        (StateManager, "release", doing_nothing, "state slot has no owner"),
        (StatePool, "discard", doing_nothing, "outlived its page"),
    ],
)
def test_it_catches_a_planted_fault(owner, method, plant, complaint, monkeypatch):
    monkeypatch.setattr(owner, method, plant(getattr(owner, method)))
    with pytest.raises(AssertionError, match=complaint):
        explore(Phase.generate)
