"""The scheduler against a simulated device, whose every token depends on all that its pages hold."""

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

CONTEXT, PAGE, ROWS, STOP = 40, 4, 5, 0


def next_token(history):
    return zlib.crc32(bytes(history)) % 12


def alone(request):
    tokens = []
    while len(tokens) < request.max_tokens and not set(tokens) & set(request.stop_tokens):
        tokens.append(next_token(request.prompt + tokens))
    return tokens


def make_plan(width=1, prefix_cache=True):
    return SimpleNamespace(
        kv=SimpleNamespace(page_size=PAGE),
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
    """A step that is wider than one token writes all of them and keeps a random few, as speculation does."""

    def __init__(self, plan, pages, rng):
        self.width, self.rng = plan.step_width, rng
        self.table = np.zeros((ROWS + 1, plan.pages_per_sequence), np.int32)
        self.cache = np.full((pages + 1, PAGE), 255)
        self.lengths, self.last = [0] * (ROWS + 1), [0] * (ROWS + 1)

    def write(self, row, start, tokens):
        for position, token in enumerate(tokens, start):
            self.cache[self.table[row, position // PAGE], position % PAGE] = token

    def read(self, row, length):
        return self.cache[self.table[row]].flatten()[:length].tolist()

    def run(self, step):
        self.table.put(step.new_entries, step.new_pages)
        for row in step.decode_rows:
            self.write(row, self.lengths[row], [self.last[row]] + [254] * (self.width - 1))
            self.lengths[row] += 1
        for chunk in step.chunks:
            self.write(chunk.row, chunk.start, chunk.tokens)
            self.lengths[chunk.row] = chunk.stop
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


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("ahead", "width", "prefix_cache"), [(0, 1, True), (1, 1, True), (1, 3, True), (1, 1, False)])
def test_under_pressure_every_request_gets_its_own_tokens_and_no_page_is_lost(seed, ahead, width, prefix_cache):
    rng, plan, pages = random.Random(seed), make_plan(width, prefix_cache), 14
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
    assert sorted(scheduler.pool.allocate(scheduler.pool.available)) == list(range(1, pages + 1))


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
