"""How the scheduler of an embedding model fills its steps."""

from types import SimpleNamespace

import numpy as np

from core import SamplingParams
from core.engine.scheduler.packing import PackingScheduler
from core.messages import Request


def scheduler_with(*lengths, priorities=None):
    plan = SimpleNamespace(kv=SimpleNamespace(page_size=4, tokens=24), chunk_size=16, max_sequences=8)
    scheduler = PackingScheduler(plan)
    for number, length in enumerate(lengths):
        priority = (priorities or {}).get(number, 0)
        scheduler.add(Request(number, [number] * length, SamplingParams(), 1, [], priority=priority))
    return scheduler


def test_a_step_ends_at_its_tokens_or_its_pages_and_has_no_padding():
    scheduler = scheduler_with(7, 9, *[1] * 7)
    assert [each.tokens.tolist() for each in iter(scheduler.schedule, None)] == [
        [1] * 9 + [0] * 7,
        [2, 3, 4, 5, 6, 7],
        [8],
    ]


def test_an_urgent_text_goes_first_and_a_long_one_runs_alone():
    scheduler = scheduler_with(2, 20, 3, priorities={1: 5})
    steps = [(each.start, each.counts.tolist(), each.is_last) for each in iter(scheduler.schedule, None)]
    assert steps == [(0, [16], False), (16, [4], True), (0, [3, 2], True)]


def test_aborted_texts_get_no_output_whether_running_half_done_or_waiting():
    scheduler = scheduler_with(2, 20, 3, 4)
    scheduler.schedule(), scheduler.schedule()
    for number in range(3):
        scheduler.abort(number)
    assert scheduler.schedule().tokens.tolist() == [3] * 4
    outputs = [scheduler.commit(np.ones((count, 2), np.float32)) for count in (1, 0, 1)]
    assert [list(each.details) for each in outputs] == [[], [], [3]]
    assert scheduler.idle
