"""The scheduler against a simulated device, whose every token depends on all that its pages hold."""

import itertools
import random
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from core import SamplingParams
from core.engine.page_pool import PagePool
from core.engine.scheduler import Scheduler
from core.engine.step import StepResult
from core.messages import Request
from core.plan import KVCost, SlidingPlan

CONTEXT, PAGE, ROWS, STOP, WINDOW = 40, 4, 5, 0, 14


def next_token(history):
    return zlib.crc32(bytes(history)) % 12


def digest(history):
    return zlib.crc32(bytes(history))


def alone(request):
    tokens = []
    while len(tokens) < request.max_tokens and not set(tokens) & set(request.stop_tokens):
        tokens.append(next_token(request.prompt + tokens))
    return tokens


def make_plan(width=1, prefix_cache=True, sliding_ratio=None):
    sliding = sliding_ratio and SlidingPlan(window=WINDOW, bytes_per_token=1, min_tokens=28, ratio=sliding_ratio)
    return SimpleNamespace(
        kv=KVCost(page_size=PAGE, bytes_per_token=1, sliding=sliding),
        chunk_size=10,
        step_width=width,
        seed=0,
        draft=None,
        prefix_cache=prefix_cache,
        max_sequences=ROWS,
        context_length=CONTEXT,
        pages_per_sequence=-(-(CONTEXT + width - 1) // PAGE),
    )


class Device:
    """A step that is wider than one token writes all of them and keeps a random few, as speculation does.

    A sliding layer caches a digest of all that came before each position, and must find it there for a whole window.
    """

    def __init__(self, plan, pages, rng):
        self.width, self.rng = plan.step_width, rng
        self.tables = np.zeros((plan.kv.groups, ROWS + 1, plan.pages_per_sequence), np.int32)
        self.table, self.slides = self.tables[0], plan.kv.groups > 1
        self.digests = np.zeros((plan.kv.group_pages(pages)[-1] + 1, PAGE), np.int64)
        self.cache = np.full((pages + 1, PAGE), 255)
        self.lengths, self.last = [0] * (ROWS + 1), [0] * (ROWS + 1)

    def write(self, row, start, tokens):
        for position, token in enumerate(tokens, start):
            self.cache[self.table[row, position // PAGE], position % PAGE] = token
            if self.slides:
                self.digests[self.sliding_slot(row, position)] = digest(self.read(row, position + 1))

    def sliding_slot(self, row, position):
        return self.tables[1, row, position // PAGE], position % PAGE

    def attend(self, row, start, stop):
        for position in range(max(start + 1 - WINDOW, 0), stop) if self.slides else ():
            assert self.digests[self.sliding_slot(row, position)] == digest(self.read(row, position + 1))

    def read(self, row, length):
        return self.cache[self.table[row]].flatten()[:length].tolist()

    def run(self, step):
        self.tables.put(step.new_entries, step.new_pages)
        for row in step.decode_rows:
            self.write(row, self.lengths[row], [self.last[row]] + [254] * (self.width - 1))
            self.lengths[row] += 1
        for chunk in step.chunks:
            self.write(chunk.row, chunk.start, chunk.tokens)
            self.lengths[chunk.row] = chunk.stop
        for row in step.decode_rows:
            self.attend(row, self.lengths[row] - 1, self.lengths[row] - 1 + self.width)
        for chunk in step.chunks:
            self.attend(chunk.row, chunk.start, chunk.stop)
        tokens, counts = np.full((len(step.sampled_rows), self.width), STOP, np.int32), []
        for index, row in enumerate(step.sampled_rows):
            counts.append(self.rng.randint(1, self.width) if index < len(step.decode_rows) else 1)
            for offset in range(counts[-1]):
                if offset:
                    self.write(row, self.lengths[row], [self.last[row]])
                    self.lengths[row] += 1
                tokens[index, offset] = self.last[row] = next_token(self.read(row, self.lengths[row]))
        return StepResult(tokens, np.array(counts, np.int32), {}, {})


def make_request(number, prompt, max_tokens, stop_tokens=()):
    return Request(number, prompt, SamplingParams(), max_tokens, list(stop_tokens))


@pytest.mark.parametrize(("ahead", "width", "prefix_cache"), [(0, 1, True), (1, 1, True), (1, 3, True), (1, 1, False)])
@pytest.mark.parametrize(
    ("pages", "sliding_ratio", "seed"), [*((14, None, seed) for seed in range(4)), (14, 0.9, 0), (40, 0.33, 1)]
)
def test_under_pressure_every_request_gets_its_own_tokens_and_no_page_is_lost(
    pages, sliding_ratio, seed, ahead, width, prefix_cache
):
    rng, plan = random.Random(seed), make_plan(width, prefix_cache, sliding_ratio)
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
            in_flight.append(device.run(step))
        if len(in_flight) > (ahead if step else 0):
            output = scheduler.commit(in_flight.popleft())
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
        twins, count = scheduler.windows.pool, plan.kv.group_pages(pages)[1]
        assert twins.available == count
        assert sorted(twins.create(everything[:count])) == list(range(1, count + 1))


def test_a_prefix_is_reused_as_far_as_its_window_survives_and_is_mended_by_computing_it_again():
    plan, numbers = make_plan(sliding_ratio=0.1), itertools.count()
    scheduler, device = Scheduler(plan, 60), Device(plan, 60, random.Random(0))

    def reused(prompt):
        scheduler.add(make_request(number := next(numbers), prompt, 1))
        while not scheduler.idle:
            output = scheduler.commit(device.run(scheduler.schedule()))
        return output.details[number].cached_tokens

    long = list(range(37))
    assert reused(long) == 0
    # The seven sliding pages hold the end of it. The full layers still have it all.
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
        held.append([context - pool.available * page for pool in (scheduler.pool, scheduler.windows.pool)])
        ones = np.ones(len(step.sampled_rows), np.int32)
        scheduler.commit(StepResult(ones[:, None], ones, {}, {}))
    full, sliding = np.array(held).T
    assert full[-1] == context
    assert sliding.max() == window + chunk
    assert sliding[context // chunk :].max() == window + page


def test_a_page_is_not_reused_while_a_step_in_flight_writes_it():
    scheduler = Scheduler(make_plan(prefix_cache=False), pages=10)
    scheduler.add(make_request(0, [1] * 8, 5))
    scheduler.schedule()
    scheduler.abort(0)
    assert scheduler.pool.available == 8
    scheduler.commit(StepResult(np.ones((1, 1), np.int32), np.ones(1, np.int32), {}, {}))
    assert scheduler.pool.available == 10


def test_the_prefix_that_was_used_longest_ago_is_evicted_first_and_from_its_end():
    pool = PagePool(pages=6, page_size=2, caching=True)
    old, recent = np.arange(6, dtype=np.int32), np.arange(10, 16, dtype=np.int32)

    def use(tokens):
        lease, cached = pool.lease(tokens)
        pool.release(lease, tokens, np.append(cached, pool.allocate(3 - len(cached))))

    for tokens in (recent, old, recent):
        use(tokens)
    pool.allocate(2)
    assert [len(pool.lease(tokens)[1]) for tokens in (old, recent)] == [1, 3]
