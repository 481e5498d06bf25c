"""Tests where the scheduler takes snapshots of recurrent state, and what hits them, against a simulated device."""

import itertools
import random
from collections import deque

import numpy as np
import pytest

from core.engine.cache.state_pool import StatePool
from core.engine.scheduler.scheduler import Scheduler
from core.engine.step import StepResult
from core.plan import KVCost, StatePlan
from tests.support.simulation import ALIGNMENT, CONTEXT, NO_FAULTS, STOP, Device, alone, make_plan, make_request

SEPARATOR = 30_000


class FullSize:
    """A scheduler with a GPU's default sizes. No device runs its steps, and every sampled token is 1."""

    def __init__(self, slots=200):
        plan, state = make_plan(), StatePlan(slots=slots, bytes_per_slot=1, track_interval=256, alignment=64)
        plan.kv = KVCost(page_size=16, bytes_per_token=1, sliding=None, state=state)
        plan.context_length, plan.chunk_size, plan.pages_per_sequence, plan.max_sequences = 16384, 8192, 1024, 32
        self.scheduler, self.ids, self.faults = Scheduler(plan, 20_000), itertools.count(), NO_FAULTS.repeat(6)
        self.prefills = []

    def serve(self, *prompts, replies=1):
        """Serve the prompts at once, and return how many tokens of each were cached."""
        cached = {next(self.ids): None for _ in prompts}
        for number, prompt in zip(cached, prompts, strict=True):
            boundaries = [position for position, token in enumerate(prompt) if token == SEPARATOR]
            self.scheduler.add(make_request(number, prompt, replies, boundaries=boundaries))
        while step := self.scheduler.schedule():
            self.prefills += [sum(len(chunk.tokens) for chunk in step.chunks)] if step.chunks else []
            ones = np.ones(len(step.sampled_rows), np.int32)
            output = self.scheduler.commit(StepResult(ones[:, None], ones, {}, {}), self.faults)
            cached |= {number: each.cached_tokens for number, each in output.details.items() if each.prefilled}
        assert self.scheduler.idle
        return list(cached.values())


def text(length, seed):
    return random.Random(seed).choices(range(2, 30_000), k=length)


def chat(*messages):
    return [token for each in messages for token in (SEPARATOR, *each, SEPARATOR, 2)] + [SEPARATOR, 2, 2]


SIZES = [(70, 20), (300, 4000), (1000, 30), (3000, 500), (4096, 128), (9000, 700)]


@pytest.mark.parametrize(("system", "user"), [*SIZES, (1470, 1500), (1471, 1500), (1472, 1500)])
def test_a_system_prompt_hits_fully_at_its_second_use(system, user):
    server = FullSize()
    first, second = (server.serve(chat(text(system, 0), text(user, seed)))[0] for seed in (1, 2))
    assert (first, second) == (0, (system + 4) // 64 * 64)


def test_shared_examples_hit_fully_at_their_second_use_and_many_messages_take_few_snapshots():
    server, examples = FullSize(), [text(150, seed) for seed in range(41)]
    server.serve(chat(*examples, text(700, 50)))
    assert server.scheduler.status(0, 0).snapshots <= 20
    assert server.serve(chat(*examples, text(700, 51))) == [41 * 153 // 64 * 64]


def test_a_system_prompts_snapshot_outlasts_the_guesses_of_other_prompts():
    server = FullSize(slots=24)
    server.serve(chat(text(1500, 0), text(1500, 1)))
    for seed in range(10, 20):
        server.serve(text(3000, seed))
    assert server.serve(chat(text(1500, 0), text(1500, 2))) == [1472]


@pytest.mark.parametrize(("system", "user"), SIZES)
def test_a_prefix_of_plain_text_hits_at_its_second_use_and_fully_at_its_third(system, user):
    server = FullSize()
    first, second, third = (server.serve(text(system, 0) + text(user, seed))[0] for seed in (1, 2, 3))
    assert first == 0 < second and system - second <= min(system / 2, user + 128)
    assert third == system // 64 * 64


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    server = FullSize()
    assert server.serve(*(text(4096, 0) + text(128, seed) for seed in range(1, 33))) == [0] + [4096] * 31
    assert server.prefills == [4224, 31 * 128]


def test_the_samples_of_one_prompt_share_it_even_after_a_hit_short_of_its_cached_pages():
    server = FullSize()
    server.serve(text(1000, 0) + text(700, 1))
    first, *others = server.serve(*[text(1000, 0) + text(700, 2)] * 4, replies=3)
    assert 0 < first < 960 and others == [1664] * 3


def test_snapshots_cost_no_extra_step():
    server = FullSize()
    server.serve(*(text(1024, seed) for seed in range(16)), text(8192, 16))
    assert server.prefills == [8192] * 3


@pytest.mark.parametrize(("replies", "dropped", "hit"), [(600, 0, 1536), (30, 0, 1024), (600, 4, 960)])
def test_the_next_turn_hits_the_reply_or_else_the_part_of_the_prompt_that_it_repeats(replies, dropped, hit):
    server, prompt = FullSize(), text(1026, 0)
    server.serve(prompt, replies=replies)
    assert server.serve(prompt[: len(prompt) - dropped] + [1] * replies + text(50, 1)) == [hit]


def test_unrelated_prompts_evict_each_others_guesses_and_not_a_snapshot_that_was_hit():
    server = FullSize(slots=24)
    for seed in (1, 2):
        server.serve(text(2000, 0) + text(500, seed))
    for seed in range(10, 20):  # These take about a hundred snapshots.
        server.serve(text(3000, seed))
    assert server.serve(text(2000, 0) + text(500, 3)) == [1984]


def test_a_pool_full_of_useful_snapshots_still_makes_room_for_guesses():
    pool = StatePool(slots=8, pages=20)
    for page, is_guess in [*((page, False) for page in range(1, 9)), *((page, True) for page in range(9, 15))]:
        assert pool.create(page, is_guess)
        pool.publish(page)
    assert pool.snapshots.nonzero()[0].tolist() == [3, 4, 5, 6, 7, 8, 13, 14]


@pytest.mark.parametrize("width", [1, 3])
def test_the_steps_that_run_past_a_stop_token_leave_no_snapshot_that_another_text_could_hit(width):
    hits = set()
    for seed in range(60):
        rng, plan = random.Random(seed), make_plan(width, state_slots=12)
        scheduler, device, in_flight = Scheduler(plan, 60), Device(plan, 60, rng), deque()
        first = make_request(0, rng.choices(range(1, 12), k=5), 20, [STOP])
        history = first.prompt + alone(first)
        second = make_request(1, history + [11] * 12, CONTEXT - len(history) - 12)
        received, details = {0: [], 1: []}, {}
        for request in (first, second):
            scheduler.add(request)
            while not scheduler.idle:
                if step := scheduler.schedule():
                    in_flight.append(device.run(step))
                if len(in_flight) > bool(step):
                    output = scheduler.commit(in_flight.popleft(), NO_FAULTS)
                    received[request.id] += output.tokens.get(request.id, [])
                    details |= {number: each for number, each in output.details.items() if each.prefilled}
        assert received[1] == alone(second)
        assert (len(history) - 2) // ALIGNMENT * ALIGNMENT <= details[1].cached_tokens <= len(history)
        hits.add(details[1].cached_tokens)
    assert hits >= {0, ALIGNMENT, 2 * ALIGNMENT}
