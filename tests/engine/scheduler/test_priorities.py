"""Tests priority scheduling against a simulated device."""

import random
from collections import defaultdict, deque

import pytest
from msgspec.structs import replace

from core.engine.scheduler.scheduler import Scheduler
from core.errors import RequestError
from core.text.priorities import Priorities
from tests.support.simulation import CONTEXT, NO_FAULTS, ROWS, Device, alone, make_plan, make_request


class Run:
    """A scheduler that works one step ahead of its device, and a record of what each request has received."""

    def __init__(self, pages, plan=None, **flags):
        plan = plan or make_plan()
        self.scheduler, self.device = Scheduler(plan, pages), Device(plan, pages, random.Random(0))
        self.priorities = Priorities(enable_priority_scheduling=True, **flags)
        self.requests, self.finished, self.in_flight = [], [], deque()
        self.tokens, self.preempted = defaultdict(list), set()

    def add(self, given, prompt, max_tokens):
        priority, below = self.priorities.scheduled(given)
        request = make_request(len(self.requests), prompt, max_tokens)
        self.requests.append(replace(request, priority=priority, preempts_below=below))
        self.scheduler.add(self.requests[-1])

    def step(self, count=1):
        for _ in range(count):
            if step := self.scheduler.schedule():
                self.in_flight.append(self.device.run(step))
            if len(self.in_flight) > bool(step):
                output = self.scheduler.commit(self.in_flight.popleft(), NO_FAULTS)
                for number, tokens in output.tokens.items():
                    self.tokens[number] += tokens
                self.preempted |= {number for number, each in output.details.items() if each.preemptions}
                self.finished += [number for number, each in output.details.items() if each.finish_reason]

    def finish(self):
        while not self.scheduler.idle:
            self.step()
        assert [self.tokens[each.id] for each in self.requests] == list(map(alone, self.requests))


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        ({}, [2, 1, 4, 3, 0]),
        ({"schedule_low_priority_values_first": True}, [3, 1, 4, 2, 0]),
        ({"default_priority_value": 1}, [2, 0, 1, 4, 3]),
    ],
)
def test_requests_start_by_priority_and_then_by_arrival(flags, order):
    run = Run(60, **flags)
    for number, priority in enumerate([None, 1, 7, -3, 1]):
        run.add(priority, [number] * 10, 1)
    run.finish()
    assert run.finished == order


@pytest.mark.parametrize("short_of", ["request indices", "pages"])
@pytest.mark.parametrize(
    ("priority", "flags", "preempts"),
    [(11, {}, True), (10, {}, False), (99, {"disable_priority_preemption": True}, False)],
)
def test_a_request_preempts_only_one_that_it_outranks_by_more_than_the_threshold(short_of, priority, flags, preempts):
    run = Run(100, **flags) if short_of == "request indices" else Run(14, **flags)
    count, length = (ROWS, 2) if short_of == "request indices" else (2, 16)
    for number in range(count):
        run.add(50 if number else 0, [number] * length, 12)
    run.step(4)
    run.add(priority, [9] * 20, 1)
    run.finish()
    assert (run.preempted, run.finished[0] == count) == ({0} if preempts else set(), preempts)


def test_nothing_is_preempted_for_a_request_that_fits():
    run = Run(60)
    run.add(0, [1] * 30, 5)
    run.step()
    run.add(99, [2] * 4, 1)
    run.finish()
    assert not run.preempted


def test_when_pages_run_out_the_least_urgent_is_preempted_even_if_it_is_the_oldest():
    run = Run(12)
    run.add(0, [1] * 4, 30)
    run.step(2)
    run.add(1, [2] * 4, 30)
    run.finish()
    assert (run.preempted, run.finished) == ({0}, [1, 0])


@pytest.mark.parametrize("options", [{}, {"width": 3}, {"sliding_ratio": 0.9}, {"state_slots": 8}], ids=str)
def test_under_pressure_every_request_gets_its_own_tokens_and_no_page_is_lost(options):
    run, rng = Run(14, make_plan(**options)), random.Random(0)
    stem = rng.choices(range(12), k=24)
    for _ in range(60):
        prompt = stem[: rng.randint(0, 20)] + rng.choices(range(12), k=rng.randint(1, 4))
        run.add(rng.choice([None, 0, 5, 20, 40]), prompt, rng.randint(1, CONTEXT - len(prompt)))
        run.step(rng.randint(0, 12))
    run.finish()
    assert run.preempted and run.scheduler.pool.available == 14


def test_without_the_flag_only_a_priority_of_zero_is_taken():
    assert Priorities().scheduled(0) == Priorities().scheduled(None) == (0, None)
    with pytest.raises(RequestError, match="--enable-priority-scheduling"):
        Priorities().scheduled(1)
