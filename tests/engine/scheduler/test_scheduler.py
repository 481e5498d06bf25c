"""Tests the scheduler and the prefix cache against a simulated device."""

import itertools
import random
from collections import deque
from unittest.mock import Mock

import numpy as np
import pytest

from core.engine.cache.page_pool import PagePool
from core.engine.scheduler.scheduler import Scheduler
from core.engine.step import StepResult
from core.plan import KVCost, SlidingPlan
from tests.support.simulation import CONTEXT, NO_FAULTS, POISON, STOP, Device, alone, make_plan, make_request


@pytest.mark.parametrize(
    ("ahead", "width", "prefix_cache"), [(0, 1, True), (1, 1, True), (1, 3, True), (1, 1, False), (3, 1, True)]
)
@pytest.mark.parametrize(
    ("pages", "sliding_ratio", "seed"), [*((14, None, seed) for seed in range(4)), (14, 0.9, 0), (40, 0.33, 1)]
)
def test_under_pressure_every_request_gets_its_own_tokens_and_no_page_is_lost(
    pages, sliding_ratio, seed, ahead, width, prefix_cache
):
    rng, plan = random.Random(seed), make_plan(width, prefix_cache, sliding_ratio, stages=4 * (ahead == 3))
    scheduler, device = Scheduler(plan, pages), Device(plan, pages, rng)
    stems = [rng.choices(range(12), k=24) for _ in range(3)]
    requests, received, finished, aborted, in_flight = [], {}, set(), set(), deque()
    preemptions = reused = 0
    while len(requests) < 150 or not scheduler.idle:
        if len(requests) < 150 and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(range(12), k=rng.randint(0, 3))
            room = CONTEXT - len(prompt)
            requests.append(
                make_request(len(requests), prompt, rng.choice([1, room, room // 2]), [STOP] * rng.randint(0, 1))
            )
            scheduler.add(requests[-1])
        if requests and rng.random() < 0.03:
            aborted.add(victim := rng.choice([each.id for each in requests if each.id not in finished][:8] or [0]))
            scheduler.abort(victim)
        if step := scheduler.schedule():
            if plan.stages:  # A pipeline's first stage has only the tokens that the host has seen.
                assert scheduler.last_tokens(step.decode_rows).tolist() == [device.last[n] for n in step.decode_rows]
            in_flight.append(device.run(step))
        if len(in_flight) > (ahead if step else 0):
            output = scheduler.commit(in_flight.popleft(), NO_FAULTS)
            assert not (output.tokens.keys() | output.details.keys()) & (aborted | finished)
            for number, tokens in output.tokens.items():
                received.setdefault(number, []).extend(tokens)
            for number, details in output.details.items():
                preemptions, reused = preemptions + details.preemptions, reused + details.cached_tokens
                if details.finish_reason:
                    finished.add(number)
                    stopped = received[number][-1] in requests[number].stop_tokens
                    assert details.finish_reason == ("stop" if stopped else "length")

    assert finished | aborted == set(range(150))
    for request in requests:
        tokens = received.get(request.id, [])
        assert tokens == alone(request)[: None if request.id in finished else len(tokens)]
    assert preemptions > 0
    assert (reused > 0) == prefix_cache
    assert sorted(everything := scheduler.pool.allocate(scheduler.pool.available)) == list(range(1, pages + 1))
    if sliding_ratio:
        swa_pages, count = scheduler.groups.managers[1].pool, plan.kv.group_pages(pages)[1]
        assert swa_pages.available == count
        assert sorted(swa_pages.create(everything[:count])) == list(range(1, count + 1))


def test_a_prefix_is_reused_as_far_as_its_window_survives_and_is_mended_by_computing_it_again():
    plan, numbers = make_plan(sliding_ratio=0.1), itertools.count()
    scheduler, device = Scheduler(plan, 60), Device(plan, 60, random.Random(0))

    def reused(prompt):
        scheduler.add(make_request(number := next(numbers), prompt, 1))
        while not scheduler.idle:
            output = scheduler.commit(device.run(scheduler.schedule()), NO_FAULTS)
        return output.details[number].cached_tokens

    long = list(range(37))
    assert reused(long) == 0
    # The seven SWA pages hold only the end of the prompt. The full-attention layers still have all of it.
    assert [reused(long), reused(long[:13]), reused(long[:13])] == [36, 0, 12]


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_at_32k_tokens_sliding_layers_hold_no_more_than_the_window_and_one_chunk(prefix_cache):
    context, window, chunk, page, replies = 32_768, 512, 8192, 16, 40
    sliding = SlidingPlan(window=window, bytes_per_token=1, min_tokens=window + chunk + page, ratio=1)
    plan = make_plan(prefix_cache=prefix_cache)
    plan.kv = KVCost(page_size=page, bytes_per_token=1, sliding=sliding)
    plan.context_length, plan.chunk_size, plan.pages_per_sequence = context, chunk, context // page
    scheduler, held = Scheduler(plan, context // page), []
    scheduler.add(make_request(0, [1] * (context - replies), replies))
    while step := scheduler.schedule():
        held.append([context - pool.available * page for pool in (scheduler.pool, scheduler.groups.managers[1].pool)])
        ones = np.ones(len(step.sampled_rows), np.int32)
        scheduler.commit(StepResult(ones[:, None], ones, {}, {}), NO_FAULTS)
    full, sliding = np.array(held).T
    assert full[-1] == context
    assert sliding.max() == window + chunk
    assert sliding[context // chunk :].max() == window + page


def test_a_prefix_is_shared_only_under_one_salt_even_within_a_step():
    scheduler, device = Scheduler(make_plan(), 60), Device(make_plan(), 60, random.Random(0))
    details = {}
    for number, salt in enumerate(["", "a", "b", "a", "", "b "]):
        scheduler.add(make_request(number, [1] * 5, 1, salt=salt))
    while step := scheduler.schedule():
        details |= scheduler.commit(device.run(step), NO_FAULTS).details
    assert [details[number].cached_tokens for number in range(6)] == [0, 0, 0, 4, 4, 0]
    status = scheduler.status(dp_rank=0, held=0)
    assert (status.prompt_tokens, status.cached_tokens, status.generated_tokens, status.decodes) == (30, 8, 6, 0)


@pytest.mark.parametrize(("abandoned", "computed"), [(False, [9, 1]), (True, [1, 9, 9])])
def test_nan_leaves_the_prefix_cache_with_the_first_request_that_it_reaches(abandoned, computed):
    scheduler, device, chunks = Scheduler(make_plan(), 60), Device(make_plan(), 60, random.Random(0)), []
    scheduler.add(make_request(0, [1] * 8 + [POISON], 1))
    if abandoned:
        result = device.run(scheduler.schedule())
        scheduler.abort(0)
        scheduler.commit(result, device.faults)
    for number in (1, 2, None):
        while step := scheduler.schedule():
            chunks += [len(chunk.tokens) for chunk in step.chunks if POISON not in chunk.tokens]
            scheduler.commit(device.run(step), device.faults)
        scheduler.add(make_request(number, [1] * 9, 1))
    assert chunks == computed


def test_a_request_that_does_not_fit_is_not_tried_again_until_pages_are_released(monkeypatch):
    scheduler, device = Scheduler(make_plan(), 10), Device(make_plan(), 10, random.Random(0))
    monkeypatch.setattr(scheduler.pool, "lock_prefix", lock_prefix := Mock(wraps=scheduler.pool.lock_prefix))
    scheduler.add(make_request(0, [1] * 8, 30))
    scheduler.add(make_request(1, [2] * 36, 1))
    loads = []
    while step := scheduler.schedule():
        loads.append(scheduler.status(dp_rank=0, held=0))
        scheduler.commit(device.run(step), NO_FAULTS)
    assert scheduler.idle and lock_prefix.call_count == 3
    assert [(each.running, each.queued, each.used_tokens) for each in loads[:2]] == [(1, 1, 8), (1, 1, 12)]


def test_a_page_is_not_reused_while_a_step_in_flight_writes_it():
    scheduler = Scheduler(make_plan(prefix_cache=False), pages=10)
    scheduler.add(make_request(0, [1] * 8, 5))
    scheduler.schedule()
    scheduler.abort(0)
    assert scheduler.pool.available == 8
    scheduler.commit(StepResult(np.ones((1, 1), np.int32), np.ones(1, np.int32), {}, {}), NO_FAULTS)
    assert scheduler.pool.available == 10


def test_the_prefix_that_was_used_longest_ago_is_evicted_first_and_from_its_end():
    pool = PagePool(pages=6, page_size=2, caching=True)
    old, recent = np.arange(6, dtype=np.int32), np.arange(10, 16, dtype=np.int32)

    def use(tokens):
        prefix_lock, cached = pool.lock_prefix(tokens)
        pool.release(prefix_lock, tokens, np.append(cached, pool.allocate(3 - len(cached))))

    for tokens in (recent, old, recent):
        use(tokens)
    pool.allocate(2)
    assert [len(pool.lock_prefix(tokens)[1]) for tokens in (old, recent)] == [1, 3]


@pytest.mark.parametrize(
    ("prompts", "steps"),
    [([3, 3, 3, 3, 3], [[3, 3], [3, 3], [3]]), ([2, 15, 1], [[2, 8], [7], [1]]), ([23, 1], [[10], [10], [3, 1]])],
)
def test_a_step_that_saturates_the_gpu_starts_no_further_prompt_but_long_ones_get_whole_chunks(prompts, steps):
    plan = make_plan(prefix_cache=False)
    plan.saturating_tokens = 4
    scheduler = Scheduler(plan, 40)
    for number, length in enumerate(prompts):
        scheduler.add(make_request(number, [1] * length, 1))
    assert [[len(each.tokens) for each in scheduler.schedule().chunks] for _ in steps] == steps
