"""A simulated device for the scheduler, whose every token depends on all that its pages hold."""

import zlib
from types import SimpleNamespace

import numpy as np

from core import SamplingParams
from core.engine.step import StepResult
from core.messages import Logprob, Request
from core.ops.sampling_tables import NO_FAULT
from core.plan import KVCost, SlidingPlan

CONTEXT, PAGE, ROWS, STOP, WINDOW = 40, 4, 5, 0, 14
POISON, NAN = 12, 253
"""A token whose keys and values are not finite, and what the cache then holds."""
NO_FAULTS = np.full(ROWS + 1, NO_FAULT, np.int32)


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
    As in masked attention, NaN spreads to every position of a chunk that holds any or attends to any.
    """

    def __init__(self, plan, pages, rng):
        self.width, self.rng = plan.step_width, rng
        self.tables = np.zeros((plan.kv.groups, ROWS + 1, plan.pages_per_sequence), np.int32)
        self.table, self.slides = self.tables[0], plan.kv.groups > 1
        self.digests = np.zeros((plan.kv.group_pages(pages)[-1] + 1, PAGE), np.int64)
        self.cache = np.full((pages + 1, PAGE), 255)
        self.lengths, self.last = [0] * (ROWS + 1), [0] * (ROWS + 1)
        self.faults = NO_FAULTS.copy()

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
        for pool, pages in zip((self.cache, self.digests), step.pages_to_zero, strict=False):
            pool[pages] = 255
        self.faults[[each.row for each in step.admissions]] = NO_FAULT
        scores = {}
        for row in step.decode_rows:
            self.write(row, self.lengths[row], [self.last[row]] + [254] * (self.width - 1))
            self.lengths[row] += 1
        for chunk in step.chunks:
            spoilt = POISON in chunk.tokens or NAN in self.read(chunk.row, chunk.start)
            self.write(chunk.row, chunk.start, [NAN] * len(chunk.tokens) if spoilt else chunk.tokens)
            self.lengths[chunk.row] = chunk.stop
            if chunk.scoring:
                scores[chunk.row] = [Logprob(token, np.nan if spoilt else -1.0, []) for token in chunk.scoring.tokens]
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
                if NAN in (history := self.read(row, self.lengths[row])):
                    self.faults[row] = min(self.faults[row], len(history))
                tokens[index, offset] = self.last[row] = next_token(history)
        return StepResult(tokens, np.array(counts, np.int32), {}, scores)


def make_request(number, prompt, max_tokens, stop_tokens=(), salt="", **params):
    return Request(number, prompt, SamplingParams(**params), max_tokens, list(stop_tokens), cache_salt=salt)
