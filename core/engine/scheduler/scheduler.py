"""Decides what each step runs. It works ahead of the device, and learns the results a step late."""

import random
import time
from collections import OrderedDict, defaultdict
from dataclasses import asdict, dataclass, field

import numpy as np

from core.engine.cache.page_pool import PagePool, PrefixLock
from core.engine.cache.prefix_cache import Keys
from core.engine.cache.request_table import RequestTable
from core.engine.cache.swa_pool import SWAPool, Windows
from core.engine.scheduler.totals import Totals
from core.engine.step import Admission, Chunk, Ints, PromptScoring, Step, StepResult
from core.messages import Details, FinishReason, Request, Status, StepOutput
from core.plan import KVCost, Plan

_NOT_FINITE = "the model's logits were not finite: its weights may be damaged, or its numbers may overflow their type"


@dataclass(slots=True)
class _Sequence:
    """What outlives a preemption."""

    request: Request
    seed: int
    tokens: Ints
    """As of the last time that it began to wait."""
    next_scored: int
    """The first prompt position whose log-probability is still owed; the prompt's length if there is none."""
    arrived: float = field(default_factory=time.monotonic)
    queued_s: float = 0.0
    cached_tokens: int = 0
    preemptions: int = 0
    suspect: bool = False
    """Its logits were not finite once. It has since neither used the prefix cache nor added to it."""


@dataclass(frozen=True, slots=True)
class _Running:
    sequence: _Sequence
    row: int
    prefix_lock: PrefixLock


def _make_windows(kv: KVCost, pages: int, table: RequestTable) -> Windows | None:
    if not kv.sliding:
        return None
    swa_pages = SWAPool(kv.group_pages(pages)[1], pages, kv.sliding.window, kv.page_size)
    return Windows(swa_pages, table, kv.page_size, kv.sliding.min_tokens // kv.page_size)


class Scheduler:
    def __init__(self, plan: Plan, pages: int, seed: str = "") -> None:
        self._page_size = plan.kv.page_size
        self._chunk_size = plan.chunk_size
        self._width = plan.step_width
        self._seeds = random.Random(seed)
        self._table = RequestTable(plan)
        self.windows = _make_windows(plan.kv, pages, self._table)
        self.pool = PagePool(pages, plan.kv.page_size, plan.prefix_cache, self.windows.pool if self.windows else None)
        # Both by request id, oldest first.
        self._waiting: OrderedDict[int, _Sequence] = OrderedDict()
        self._running: dict[int, _Running] = {}
        self._prefilling: _Running | None = None
        """The one request whose prompt the last step left unfinished."""
        self._ended: list[_Running] = []
        """They keep their rows and pages until no step in flight uses them."""
        self._in_flight: list[Step] = []
        self._refused: _Sequence | None = None
        """It did not fit, and no page has been released since. Each try takes time in proportion to its prompt."""
        self._totals = Totals()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running or self._in_flight)

    def status(self, dp_rank: int, held: int) -> Status:
        """`held` more requests wait elsewhere."""
        return Status(
            dp_rank=dp_rank,
            running=len(self._running),
            queued=len(self._waiting) + held,
            used_tokens=(self.pool.pages - self.pool.available) * self._page_size,
            **asdict(self._totals),
        )

    def add(self, request: Request) -> None:
        params = request.params
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed % 2**63
        first = len(request.prompt) if params.prompt_logprobs_from is None else params.prompt_logprobs_from
        self._waiting[request.id] = _Sequence(request, seed, np.array(request.prompt, np.int32), max(first, 1))

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if request_id in self._running:
            self._end(request_id)
            self._release_ended()

    def pause(self, request_id: int, paused: bool) -> None:
        """A paused request keeps its row and pages, but is not decoded. A preemption ends the pause."""
        if running := self._running.get(request_id):
            self._table.paused[running.row] = paused

    def request_ids(self, rows: Ints) -> list[int]:
        """A row keeps its request until every step that uses it has been committed."""
        ids: list[int] = self._table.ids[rows].tolist()
        return ids

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until one in flight has been committed."""
        table, windows = self._table, self.windows
        rows = table.decodable_rows()
        if windows:
            self._slide(windows, rows)
        while (shortfalls := self._shortfalls(rows)).sum() > self._room_to_decode():
            if self._in_flight:
                return None  # It may free pages, and a request can only be preempted with all its tokens known.
            self._preempt_newest()
            rows = table.decodable_rows()
        changed = [self._grow(rows, shortfalls)]
        if windows:
            windows.grow(changed[0])
        table.scheduled[rows] += self._width

        admissions, chunks, budget = [], [], self._chunk_size
        while budget:
            if not self._prefilling:
                if (admission := self._admit()) is None:
                    break
                admissions.append(admission)
                changed.append(table.entries(admission.row, 0, table.page_counts[admission.row]))
            if (chunk := self._next_chunk(budget)) is None:
                break
            chunks.append(chunk)
            budget -= len(chunk.tokens)
        if not len(rows) and not chunks:
            return None
        sampled = np.append(rows, np.array([chunk.row for chunk in chunks if chunk.is_last], np.int32))
        pages = table.page_table.take(entries := np.concatenate(changed))
        if windows:
            entries, pages = windows.add_changes(entries, pages)
        step = Step(
            admissions=admissions,
            new_entries=entries,
            new_pages=pages,
            pages_to_zero=self.pool.take_pages_to_zero(),
            decode_rows=rows,
            decode_lengths=table.scheduled[rows],
            chunks=chunks,
            sampled_rows=sampled,
            top_logprobs=table.top_logprobs[sampled],
        )
        self._in_flight.append(step)
        return step

    def commit(self, result: StepResult, faults: Ints) -> StepOutput:
        """Take in the result of the oldest step in flight. Requests that ended meanwhile hear nothing of it.

        `faults` is the sampler's. A later step may be writing to it, but only of positions that are not yet known.
        """
        step, table = self._in_flight.pop(0), self._table
        table.scheduled[step.decode_rows] -= self._width - result.counts[: len(step.decode_rows)]
        counts, stopped, exhausted = table.append(step.sampled_rows, result.tokens, result.counts)
        details: defaultdict[int, Details] = defaultdict(Details)
        faulty = faults[step.sampled_rows] < table.known[step.sampled_rows]
        if (unscorable := result.rows_with_nan_scores()) or faulty.any():
            faulty |= np.isin(step.sampled_rows, unscorable)
            table.known[step.sampled_rows[faulty]] -= counts[faulty]
            counts[faulty] = 0
            for each in filter(None, map(self._admitted, sorted({*step.sampled_rows[faulty], *unscorable}))):
                if not self._retry(each, step):
                    own = details[each.sequence.request.id]
                    own.finish_reason, own.failure, own.server_fault = "abort", _NOT_FINITE, True
        ids, kept = table.ids[step.sampled_rows].tolist(), counts.tolist()
        tokens = {i: row[:n] for i, row, n in zip(ids, result.tokens.tolist(), kept, strict=True) if n}
        self._totals.add_step(kept, len(step.decode_rows))

        for row, logprobs in result.logprobs.items():
            if (request_id := int(table.ids[row])) in tokens:
                details[request_id].logprobs = logprobs[: len(tokens[request_id])]
        for chunk in step.chunks:
            if running := self._admitted(chunk.row):
                sequence, own = running.sequence, details[running.sequence.request.id]
                own.prefilled, own.prompt_logprobs = True, result.prompt_logprobs.get(chunk.row, [])
                own.cached_tokens, own.preemptions = sequence.cached_tokens, sequence.preemptions
                own.queued_s = sequence.queued_s
        endings: dict[FinishReason, Ints] = {"stop": stopped, "length": exhausted}
        for reason, rows in endings.items():
            for running in filter(None, map(self._admitted, rows.tolist())):
                details[running.sequence.request.id].finish_reason = reason
                self._end(running.sequence.request.id)
        self._release_ended()
        return StepOutput(tokens, dict(details))

    def _admitted(self, row: int) -> _Running | None:
        """None if the row's request has ended, or has started again in another."""
        running = self._running.get(int(self._table.ids[row]))
        return running if running and running.row == row else None

    def _retry(self, running: _Running, step: Step) -> bool:
        """End a request whose logits were not finite. The first time, it waits to be computed again by itself.

        NaN spreads even to earlier positions of its chunk, so a prefix that was shared may be all that is wrong.
        """
        sequence = running.sequence
        self.pool.invalidate(running.prefix_lock)
        if sequence.suspect:
            self._end(sequence.request.id)
            return False
        sequence.suspect = True
        for chunk in (chunk for each in (step, *self._in_flight) for chunk in each.chunks):
            if chunk.row == running.row and chunk.scoring:
                sequence.next_scored = min(sequence.next_scored, chunk.start + chunk.scoring.offset + 1)
        self._requeue(running)
        return True

    def _slide(self, windows: Windows, rows: Ints) -> None:
        table = self._table
        windows.slide(rows, table.known[rows] - 1)  # Lower bounds: a step in flight may keep any number of guesses.
        if self._prefilling:
            row = np.array([self._prefilling.row], np.int32)
            windows.slide(row, table.scheduled[row])

    def _room_to_decode(self) -> int:
        return min(self.pool.available, self.windows.pool.available) if self.windows else self.pool.available

    def _shortfalls(self, rows: Ints) -> Ints:
        needed = -(-(self._table.scheduled[rows] + self._width) // self._page_size)
        shortfalls: Ints = np.maximum(needed - self._table.page_counts[rows], 0)
        return shortfalls

    def _grow(self, rows: Ints, shortfalls: Ints) -> Ints:
        """Give rows their missing pages, and return the flat indices of the new entries."""
        table, entries = self._table, [rows[:0]]
        for round_number in range(shortfalls.max(initial=0)):
            short = rows[shortfalls > round_number]
            entries.append(short * table.page_table.shape[1] + table.page_counts[short])
            table.page_table.put(entries[-1], self.pool.allocate(len(short)))
            table.page_counts[short] += 1
        return np.concatenate(entries)

    def _admit(self) -> Admission | None:
        """Seat the oldest waiting request, if its whole prompt fits: then only sliding layers can make it wait."""
        if not self._waiting or not self._table.free_rows:
            return None
        if (sequence := next(iter(self._waiting.values()))) is self._refused:
            return None
        request, tokens = sequence.request, sequence.tokens
        prompt_length = len(request.prompt)
        # A position must be computed, not reused, if its logits are wanted.
        computed_from = (sequence.next_scored if sequence.next_scored < prompt_length else len(tokens)) - 1
        keys = self._table.cache_keys(tokens, 0 if sequence.suspect else computed_from, request.media)
        prefix_lock, cached = self.pool.prefix_lock(keys, request.cache_salt)
        missing = -(-len(tokens) // self._page_size) - len(cached)
        # A spare page for each running request keeps the newcomer from being preempted at once.
        spare, row = len(self._running), self._table.free_rows[-1]
        fits = missing + spare <= self.pool.available
        if not fits or (self.windows and not self.windows.admit(row, cached, missing, spare)):
            self.pool.release(prefix_lock, tokens[:0], cached)
            self._refused = None if fits else sequence
            return None
        del self._waiting[request.id]
        reused = len(cached) * self._page_size
        if not (sequence.preemptions or sequence.suspect):
            sequence.cached_tokens, sequence.queued_s = reused, time.monotonic() - sequence.arrived
            self._totals.prompt_tokens += prompt_length
            self._totals.cached_tokens += reused
        self._table.admit(
            self._table.free_rows.pop(), request, tokens, np.append(cached, self.pool.allocate(missing)), reused
        )
        self._running[request.id] = self._prefilling = _Running(sequence, row, prefix_lock)
        return Admission(row, request.params, sequence.seed, tokens[:prompt_length], tokens[prompt_length:])

    def _next_chunk(self, budget: int) -> Chunk | None:
        """None if the sliding layers have no room for one."""
        running = self._prefilling
        assert running is not None
        table, sequence, row = self._table, running.sequence, running.row
        start = int(table.scheduled[row])
        stop = min(start + budget, len(sequence.tokens))
        if self.windows:
            if (stop := min(stop, self.windows.reach(row))) == start:
                return None
            self.windows.cover(row, stop)
        table.scheduled[row] = stop
        # Steps run in order, and each layer writes a step's keys before it attends. So these pages can be
        # shared at once, even with a request of this same step.
        self.pool.share(running.prefix_lock, self._keys_to_cache(running), table.pages(row))

        scoring, scored = (None, sequence.tokens[sequence.next_scored : min(stop + 1, len(sequence.request.prompt))])
        if len(scored):
            top_logprobs = sequence.request.params.logprobs or 0
            scoring = PromptScoring(sequence.next_scored - 1 - start, scored, top_logprobs)
            sequence.next_scored += len(scored)
        if is_last := stop == len(sequence.tokens):
            self._prefilling = None
            table.decoding[row] = True
        following = 0 if is_last else int(sequence.tokens[stop])
        media = tuple(each for each in sequence.request.media if each.start < stop and start < each.stop)
        return Chunk(row, start, sequence.tokens[start:stop], is_last, scoring, following, media)

    def _keys_to_cache(self, running: _Running) -> Keys:
        sequence = running.sequence
        return sequence.tokens[:0] if sequence.suspect else self._table.cached_keys(running.row, sequence.request.media)

    def _preempt_newest(self) -> None:
        """The oldest is never preempted, and none is admitted before an older one. So every request finishes."""
        running = next(reversed(self._running.values()))
        running.sequence.preemptions += 1
        self._totals.preemptions += 1
        self._requeue(running)
        self._release_ended()

    def _requeue(self, running: _Running) -> None:
        request_id = running.sequence.request.id
        running.sequence.tokens = self._table.tokens[running.row, : self._table.known[running.row]].copy()
        self._end(request_id)
        self._waiting[request_id] = running.sequence
        self._waiting.move_to_end(request_id, last=False)

    def _end(self, request_id: int) -> None:
        running = self._running.pop(request_id)
        if running is self._prefilling:
            self._prefilling = None
        self._table.decoding[running.row] = False
        self._ended.append(running)

    def _release_ended(self) -> None:
        if not self._ended:
            return
        busy = {row for step in self._in_flight for row in step.decode_rows.tolist()}
        busy |= {chunk.row for step in self._in_flight for chunk in step.chunks}
        for running in self._ended:
            if (row := running.row) not in busy:
                if self.windows:
                    self.windows.release(row)
                self.pool.release(running.prefix_lock, self._keys_to_cache(running), self._table.pages(row))
                self._table.free_rows.append(row)
                self._refused = None
        self._ended = [running for running in self._ended if running.row in busy]
