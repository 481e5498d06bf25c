"""A simulated device for scheduler tests. Each token depends on everything that its request's pages hold."""

import zlib
from types import SimpleNamespace

import numpy as np

from core import SamplingParams
from core.engine.step import StepResult
from core.messages import Logprob, Request
from core.ops.sampling_tables import NO_FAULT
from core.plan import KVCost, SlidingPlan, StatePlan

CONTEXT, PAGE, ROWS, STOP, WINDOW = 40, 4, 5, 0, 14
ALIGNMENT = 2 * PAGE
POISON, NAN = 12, 253
"""A token whose keys and values are not finite, and what the cache then holds."""
EAGLE = SimpleNamespace(model=SimpleNamespace(block_size=0))
"""A plan's draft under which the prefix cache is keyed by token pairs."""
NO_FAULTS = np.full(ROWS + 1, NO_FAULT, np.int32)


def next_token(history):
    return zlib.crc32(bytes(history)) % 12


def digest(history):
    return zlib.crc32(bytes(history))


def alone(request):
    """Return the tokens that a request would generate if it ran by itself."""
    tokens = []
    while len(tokens) < request.max_tokens and not set(tokens) & set(request.stop_tokens):
        tokens.append(next_token(request.prompt + tokens))
    return tokens


def make_plan(width=1, prefix_cache=True, sliding_ratio=None, state_slots=None, stages=0):
    sliding = sliding_ratio and SlidingPlan(window=WINDOW, bytes_per_token=1, min_tokens=28, ratio=sliding_ratio)
    interval = ALIGNMENT if prefix_cache else 0
    state = state_slots and StatePlan(slots=state_slots, bytes_per_slot=1, track_interval=interval, alignment=ALIGNMENT)
    return SimpleNamespace(
        kv=KVCost(page_size=PAGE, bytes_per_token=1, sliding=sliding, state=state),
        chunk_size=10,
        saturating_tokens=float("inf"),
        step_width=width,
        seed=0,
        draft=None,
        lora=None,
        stages=[None] * stages,
        bidirectional_images=False,
        prefix_cache=prefix_cache,
        max_sequences=ROWS,
        context_length=CONTEXT,
        pages_per_sequence=-(-(CONTEXT + width - 1) // PAGE),
    )


class States:
    """Simulates recurrent layers. A state is the list of the tokens that it has seen, so a wrong one is noticed."""

    def __init__(self, plan):
        self.alignment = plan.alignment
        self.states = [[NAN]] * (plan.slots + 1)
        self.slots = {}

    def start(self, step):
        changes = self.changes = step.state
        self.slots |= changes.slots
        for source, destination in changes.copies:
            self.states[destination] = self.states[source]
        rows = [*step.decode_rows, *(chunk.request_index for chunk in step.chunks)]
        written = [self.slots[each] for each in rows] + [slot for own in changes.snapshots.values() for _, slot in own]
        assert len(set(written)) == len(written) and set(written).isdisjoint([0, *changes.sources.values()])

    def advance(self, request_index, start, tokens, is_prefill):
        slot = self.slots[request_index]
        before = self.states[self.changes.sources.get(request_index, slot)] if start else []
        assert len(before) == start, "a state is not valid at its request's length"
        self.states[slot] = after = before + list(tokens)
        for length, snapshot in self.changes.snapshots.get(request_index, ()):
            if start < length <= len(after):
                assert not is_prefill or length == len(after) or (length - start) % self.alignment == 0
                self.states[snapshot] = after[:length]

    def check(self, request_index, history):
        """Return the history that a sampled token depends on: NaN if either the state or the KV holds any."""
        state = self.states[self.slots[request_index]]
        assert state == history or NAN in state + history, "a state holds other tokens than its request's"
        return state if NAN in state else history


class Device:
    """Runs steps on token ids in place of KV. A wide step writes every position and keeps a few, like speculation.

    A sliding-window layer caches a digest of each position's prefix, and must find it there for a whole window. As in
    masked attention, NaN spreads to every position of a chunk that holds any or attends to any.
    """

    def __init__(self, plan, pages, rng):
        self.width, self.rng = plan.step_width, rng
        self.tables = np.zeros((plan.kv.groups, ROWS + 1, plan.pages_per_sequence), np.int32)
        self.table, self.slides = self.tables[0], plan.kv.groups > 1
        self.digests = np.zeros((plan.kv.group_pages(pages)[-1] + 1, PAGE), np.int64)
        self.cache = np.full((pages + 1, PAGE), 255)
        self.lengths, self.last = [0] * (ROWS + 1), [0] * (ROWS + 1)
        self.faults = NO_FAULTS.copy()
        self.states = plan.kv.state and States(plan.kv.state)

    def write(self, request_index, start, tokens):
        for position, token in enumerate(tokens, start):
            self.cache[self.table[request_index, position // PAGE], position % PAGE] = token
            if self.slides:
                self.digests[self.sliding_slot(request_index, position)] = digest(
                    self.read(request_index, position + 1)
                )

    def sliding_slot(self, request_index, position):
        return self.tables[1, request_index, position // PAGE], position % PAGE

    def attend(self, request_index, start, stop):
        for position in range(max(start + 1 - WINDOW, 0), stop) if self.slides else ():
            assert self.digests[self.sliding_slot(request_index, position)] == digest(
                self.read(request_index, position + 1)
            )

    def read(self, request_index, length):
        return self.cache[self.table[request_index]].flatten()[:length].tolist()

    def run(self, step):
        self.tables.put(step.new_entries, step.new_pages)
        for pool, pages in zip((self.cache, self.digests), step.pages_to_zero, strict=False):
            pool[pages] = 255
        self.faults[[each.request_index for each in step.admissions]] = NO_FAULT
        scores = {}
        if self.states:
            self.states.start(step)
        for request_index in step.decode_rows:
            self.write(
                request_index, self.lengths[request_index], [self.last[request_index]] + [254] * (self.width - 1)
            )
            self.lengths[request_index] += 1
        for chunk in step.chunks:
            spoilt = POISON in chunk.tokens or NAN in self.read(chunk.request_index, chunk.start)
            cached, skipped = [NAN] * len(chunk.tokens) if spoilt else chunk.tokens, max(chunk.shared - chunk.start, 0)
            self.write(chunk.request_index, chunk.start + skipped, cached[skipped:])
            if self.states:
                self.states.advance(chunk.request_index, chunk.start, cached, is_prefill=True)
            self.lengths[chunk.request_index] = chunk.stop
            if chunk.scoring:
                scores[chunk.request_index] = [
                    Logprob(token, np.nan if spoilt else -1.0, []) for token in chunk.scoring.tokens
                ]
        for request_index in step.decode_rows:
            self.attend(request_index, self.lengths[request_index] - 1, self.lengths[request_index] - 1 + self.width)
        for chunk in step.chunks:
            self.attend(chunk.request_index, chunk.start, chunk.stop)
        tokens, counts = np.full((len(step.sampled_rows), self.width), STOP, np.int32), []
        for index, request_index in enumerate(step.sampled_rows):
            counts.append(self.rng.randint(1, self.width) if index < len(step.decode_rows) else 1)
            for offset in range(counts[-1]):
                if offset:
                    self.write(request_index, self.lengths[request_index], [self.last[request_index]])
                    self.lengths[request_index] += 1
                history = self.read(request_index, self.lengths[request_index])
                if self.states:
                    if index < len(step.decode_rows):
                        self.states.advance(request_index, len(history) - 1, history[-1:], is_prefill=False)
                    history = self.states.check(request_index, history)
                if NAN in history:
                    self.faults[request_index] = min(self.faults[request_index], len(history))
                tokens[index, offset] = self.last[request_index] = next_token(history)
        return StepResult(tokens, np.array(counts, np.int32), {}, scores)


def make_request(number, prompt, max_tokens, stop_tokens=(), salt="", boundaries=(), **params):
    fields = {"cache_salt": salt, "message_boundaries": tuple(boundaries)}
    return Request(number, prompt, SamplingParams(**params), max_tokens, list(stop_tokens), **fields)
