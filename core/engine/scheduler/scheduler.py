"""The scheduler, which decides what each step runs. It works ahead of the device, and learns results a step late."""

import itertools
import random
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, replace

import numpy as np

from core.engine.cache.adapter_slots import AdapterSlots
from core.engine.cache.full_manager import FullManager
from core.engine.cache.groups import CacheGroups
from core.engine.cache.manager import Prefix
from core.engine.cache.page_pool import PrefixLock
from core.engine.cache.prefix_cache import Keys
from core.engine.cache.request_table import RequestTable
from core.engine.scheduler.microbatches import Microbatches
from core.engine.scheduler.totals import Totals
from core.engine.scheduler.waiting import Sequence, WaitingQueue
from core.engine.step import Admission, Chunk, Ints, PromptScoring, Step, StepResult
from core.messages import Details, FinishReason, Request, Status, StepOutput
from core.plan import Plan

_NOT_FINITE = "the model's logits were not finite: its weights may be damaged, or its numbers may overflow their type"


@dataclass(frozen=True, slots=True)
class Running:
    """An admitted request, with its request index and its lock on the prefix cache."""

    sequence: Sequence
    request_index: int
    prefix_lock: PrefixLock


class Scheduler:
    """Continuous batching in order of priority and arrival, with chunked prefill and preemption by recomputation."""

    def __init__(self, plan: Plan, pages: int, seed: str = "") -> None:
        self._page_size = plan.kv.page_size
        self._chunk_size = plan.chunk_size
        self._saturating_tokens = plan.saturating_tokens
        self._width = plan.step_width
        self._unsplit_kinds = ("image",) if plan.bidirectional_images else ()
        self._seeds = random.Random(seed)
        self._table = RequestTable(plan)
        self._decodable_rows = (
            Microbatches(self._table, len(plan.stages)) if plan.stages else self._table
        ).decodable_rows
        self.groups = CacheGroups(plan, pages, self._table)
        self.pool = self.groups.pool
        self.adapter_slots = AdapterSlots(plan.lora)
        self._arrivals = itertools.count()
        self._waiting = WaitingQueue(self.adapter_slots.has_room, patience=plan.max_sequences)
        self._running: dict[int, Running] = {}
        """The admitted requests, by id."""
        self._prefilling: Running | None = None
        """The one request whose prompt the last step left partly prefilled."""
        self._ended: list[Running] = []
        """Requests that have ended, but keep their request index and pages until no step in flight uses them."""
        self._in_flight: list[Step] = []
        self._did_not_fit: Sequence | None = None
        """The waiting request that did not fit. It is retried only after a release, as each try scans its prompt."""
        self._refused: Sequence | None = None
        """The waiting request that any cache group has refused since the last admission or release."""
        self._totals = Totals()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running or self._in_flight)

    @property
    def has_running(self) -> bool:
        return bool(self._running)

    def status(self, dp_rank: int, held: int) -> Status:
        """Report the load and the totals. `held` more requests are queued elsewhere, while their grammars compile."""
        states, host = self.groups.states, self.groups.host
        return Status(
            dp_rank=dp_rank,
            running=len(self._running),
            queued=len(self._waiting) + held,
            used_tokens=(self.pool.pages - self.pool.available) * self._page_size,
            used_state_slots=states.slots - states.available if states else 0,
            snapshots=states.evictable if states else 0,
            host_used_tokens=host.used_tokens if host else 0,
            host_written_tokens=host.written_tokens if host else 0,
            host_loaded_tokens=host.loaded_tokens if host else 0,
            **asdict(self._totals),
        )

    def add(self, request: Request) -> None:
        """Put a request in the waiting queue, behind all others of its priority."""
        params = request.params
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed % 2**63
        first = len(request.prompt) if params.prompt_logprobs_from is None else params.prompt_logprobs_from
        urgency = request.priority, -next(self._arrivals)
        self._waiting.add(Sequence(request, urgency, seed, np.array(request.prompt, np.int32), max(first, 1)))

    def abort(self, request_id: int) -> None:
        """Drop a waiting or running request. An unknown id is ignored."""
        self._waiting.discard(request_id)
        if request_id in self._running:
            self._end(request_id)
            self._release_ended()

    def pause(self, request_id: int, paused: bool) -> None:
        """Pause or resume a request's decoding. It keeps its request index and pages. A preemption ends the pause."""
        if running := self._running.get(request_id):
            self._table.paused[running.request_index] = paused

    def retract_all(self) -> None:
        """Preempt every running request. No step may be in flight."""
        while self._running:
            self._preempt_least_urgent()

    def drop_prefix_cache(self) -> None:
        """Empty the prefix cache. Running requests keep their KV, but will never share it."""
        self.pool.invalidate_all()
        self.groups.flush()

    def request_ids(self, rows: Ints) -> list[int]:
        """Map request indices to ids. An index keeps its request until every step that uses it has been committed."""
        ids: list[int] = self._table.ids[rows].tolist()
        return ids

    def last_tokens(self, rows: Ints) -> Ints:
        """Return the latest token that the host knows of each request index."""
        tokens: Ints = self._table.tokens[rows, self._table.known[rows] - 1]
        return tokens

    def schedule(self) -> Step | None:
        """Build the next step, or return None if nothing can run until a step in flight has been committed.

        Decoding requests get their pages first, and the least urgent are preempted if there are too few, or if a
        waiting request may take their place. Then prompt chunks fill the chunked prefill budget, or saturate the GPU.
        """
        table, groups = self._table, self.groups
        if groups.host:
            groups.host.note_step()
        rows = self._decodable_rows()
        while self._must_make_room() or not groups.reserve_decode(
            rows, self._prefilling.request_index if self._prefilling else None
        ):
            if self._in_flight:
                # That step may free pages, and a request can only be preempted once all its tokens are known.
                return None
            self._preempt_least_urgent()
            rows = self._decodable_rows()
        table.scheduled[rows] += self._width

        admissions: list[Admission] = []
        chunks, budget = [], self._chunk_size
        while budget >= groups.least_budget and (self._prefilling or self._choose_prefill(admissions)):
            if (chunk := self._next_chunk(budget)) is None:
                break
            chunks.append(chunk)
            budget -= len(chunk.tokens)
            if self._prefilling or self._chunk_size - budget >= self._saturating_tokens:
                break
        if not (len(rows) or chunks or admissions):
            return None
        sampled = np.append(rows, np.array([chunk.request_index for chunk in chunks if chunk.is_last], np.int32))
        entries, pages, pages_to_zero, state = groups.finish_step()
        step = Step(
            admissions=admissions,
            new_entries=entries,
            new_pages=pages,
            pages_to_zero=pages_to_zero,
            state=state,
            decode_rows=rows,
            decode_lengths=table.scheduled[rows],
            chunks=chunks,
            sampled_rows=sampled,
            top_logprobs=table.top_logprobs[sampled],
            logprob_temperatures=table.logprob_temperatures,
        )
        if step.has_tokens:
            self._in_flight.append(step)
        return step

    def note_verify_tokens(self, tokens: int) -> None:
        """Learn the newest step's `verify_tokens`, so that requests near their limit need not wait for its result."""
        step = self._in_flight[-1] = replace(self._in_flight[-1], verify_tokens=tokens)
        self._table.scheduled[step.decode_rows] -= self._width - tokens

    def commit(self, result: StepResult, faults: Ints) -> StepOutput:
        """Record the result of the oldest step in flight, and return its output. Requests that have ended get none.

        `faults` is `Sampler.faults`. A later step may be writing to it, but only positions that are not yet known.
        """
        step, table = self._in_flight.pop(0), self._table
        reserved = step.verify_tokens or self._width
        table.scheduled[step.decode_rows] -= reserved - result.counts[: len(step.decode_rows)]
        counts, stopped, exhausted = table.append(step.sampled_rows, result.tokens, result.counts)
        details: defaultdict[int, Details] = defaultdict(Details)
        faulty = faults[step.sampled_rows] < table.known[step.sampled_rows]
        if (unscorable := result.rows_with_nan_logprobs()) or faulty.any():
            faulty |= np.isin(step.sampled_rows, unscorable)
            table.known[step.sampled_rows[faulty]] -= counts[faulty]
            counts[faulty] = 0
            for each in filter(None, map(self._admitted, sorted({*step.sampled_rows[faulty], *unscorable}))):
                if not self._retry(each, step):
                    own = details[each.sequence.request.id]
                    own.finish_reason, own.failure, own.server_fault = "abort", _NOT_FINITE, True
        ids, kept = table.ids[step.sampled_rows].tolist(), counts.tolist()
        tokens = {i: new[:n] for i, new, n in zip(ids, result.tokens.tolist(), kept, strict=True) if n}
        self._totals.add_step(kept, len(step.decode_rows))

        for request_index, logprobs in result.logprobs.items():
            if (request_id := int(table.ids[request_index])) in tokens:
                details[request_id].logprobs = logprobs[: len(tokens[request_id])]
        for chunk in step.chunks:
            if running := self._admitted(chunk.request_index):
                sequence, own = running.sequence, details[running.sequence.request.id]
                own.prefilled, own.prompt_logprobs = True, result.prompt_logprobs.get(chunk.request_index, [])
                own.cached_tokens, own.preemptions = sequence.cached_tokens, sequence.preemptions
                own.queued_s = sequence.queued_s
        endings: dict[FinishReason, Ints] = {"stop": stopped, "length": exhausted}
        for reason, rows in endings.items():
            for running in filter(None, map(self._admitted, rows.tolist())):
                details[running.sequence.request.id].finish_reason = reason
                self._end(running.sequence.request.id)
        self._release_ended()
        drafted = result.verify.tokens - 1 if result.verify else 0
        return StepOutput(tokens, dict(details), len(self._running) if self._is_full() else None, drafted)

    def _is_full(self) -> bool:
        """Whether the next waiting request has found no room, and no request is about to release any."""
        if not self._waiting or self._ended:
            return False
        return not self._table.free_indices or self._waiting.next_admissible() in (None, self._refused)

    def _admitted(self, request_index: int) -> Running | None:
        """Return the request at this index, or None if it has ended or has been admitted again at another index."""
        running = self._running.get(int(self._table.ids[request_index]))
        return running if running and running.request_index == request_index else None

    def _retry(self, running: Running, step: Step) -> bool:
        """Requeue a request whose logits were not finite. The second time, end it instead and return False.

        The retry bypasses the prefix cache. NaN spreads even to earlier positions of a chunk, so a prefix shared with
        another request may be all that is wrong.
        """
        sequence = running.sequence
        self.groups.invalidate(running.prefix_lock)
        if sequence.saw_nan:
            self._end(sequence.request.id)
            return False
        sequence.saw_nan = True
        for chunk in (chunk for each in (step, *self._in_flight) for chunk in each.chunks):
            if chunk.request_index == running.request_index and chunk.scoring:
                sequence.next_scored = min(sequence.next_scored, chunk.start + chunk.scoring.offset + 1)
        self._requeue(running)
        return True

    def _must_make_room(self) -> bool:
        """Whether the first waiting request does not fit, and has the priority to preempt a running one."""
        if (sequence := self._waiting.first) is None or (below := sequence.request.preempts_below) is None:
            return False
        if all(each.sequence.request.priority >= below for each in self._running.values()):
            return False
        if prefix := self._lock_if_fits(sequence):
            self.pool.unlock(prefix.lock)
        return prefix is None

    def _lock_if_fits(self, sequence: Sequence) -> Prefix | None:
        """Lock and return a waiting request's cached prefix, or return None if the request cannot be admitted now."""
        if not self._table.free_indices or sequence is self._did_not_fit:
            return None
        request, tokens = sequence.request, sequence.tokens
        if not self.adapter_slots.has_room(request.adapter):
            return None
        keys = self._table.cache_keys(tokens, 0 if sequence.saw_nan else self._computed_from(sequence), request.media)
        prefix = self.groups.lock_prefix(keys, request.cache_namespace, len(tokens))
        # A spare page for each running request keeps the new one from being preempted at once.
        if refusing := self.groups.refusing(prefix, spare=len(self._running)):
            self.pool.unlock(prefix.lock)
            # Other groups can gain room in any step.
            self._did_not_fit = sequence if isinstance(refusing, FullManager) else None
            self._refused = sequence
            return None
        return prefix

    def _lock_once_loaded(self, sequence: Sequence) -> Prefix | None:
        """Like `_lock_if_fits`, but first have the host tier load what it can add. Admission waits for a long load."""
        host = self.groups.host
        if host and host.copies.is_loading:
            return None
        if (prefix := self._lock_if_fits(sequence)) is None or host is None:
            return prefix
        host.write_ahead(prefix.missing)
        if not (loaded := host.load(prefix)):
            return prefix
        sequence.loaded_tokens += loaded
        self.pool.unlock(prefix.lock)
        return None if host.copies.is_loading else self._lock_if_fits(sequence)

    def _computed_from(self, sequence: Sequence) -> int:
        """Return the first position that the prefix cache cannot supply, because its logits are needed."""
        is_scoring = sequence.next_scored < len(sequence.request.prompt)
        return (sequence.next_scored if is_scoring else len(sequence.tokens)) - 1

    def _choose_prefill(self, admissions: list[Admission]) -> bool:
        """Set `_prefilling` to the next request, adding to the step's `admissions`. Returns False if none can start."""
        if admission := self._admit():
            admissions.append(admission)
        return admission is not None

    def _admit(self) -> Admission | None:
        """Admit the first waiting request, if its whole prompt fits. After that, only SWA pages can delay it."""
        if (sequence := self._waiting.next_admissible()) is None or not (prefix := self._lock_once_loaded(sequence)):
            return None
        request, tokens, prompt_length = sequence.request, sequence.tokens, len(sequence.request.prompt)
        self._waiting.take(sequence)
        self._refused = None
        reused = prefix.hit * self._page_size
        if not (sequence.preemptions or sequence.saw_nan):
            sequence.cached_tokens, sequence.queued_s = reused, time.monotonic() - sequence.arrived
            self._totals.prompt_tokens += prompt_length
            self._totals.cached_tokens += reused
            self._totals.host_cached_tokens += min(sequence.loaded_tokens, reused)
        request_index = self._table.free_indices.pop()
        self._table.admit(request_index, request, tokens, reused)
        self.groups.admit(request_index, prefix)
        self._running[request.id] = self._prefilling = Running(sequence, request_index, prefix.lock)
        prompt, generated = tokens[:prompt_length], tokens[prompt_length:]
        lora = request.adapter, self.adapter_slots.acquire(request.adapter)
        return Admission(request_index, request.params, sequence.seed, prompt, generated, request.stop_tokens, *lora)

    def _next_chunk(self, budget: int) -> Chunk | None:
        """Schedule the next chunk of the prompt being prefilled. Returns None if a cache group has no room for one."""
        running = self._prefilling
        assert running is not None
        table, sequence, request_index = self._table, running.sequence, running.request_index
        start = int(table.scheduled[request_index])
        unsplit = [range(each.start, each.stop) for each in sequence.request.media if each.kind in self._unsplit_kinds]
        stop = self.groups.reserve_chunk(request_index, min(start + budget, len(sequence.tokens)), unsplit)
        if stop == start:
            return None
        shared = running.prefix_lock.page_count * self._page_size
        table.scheduled[request_index] = stop
        # Steps run in order, and each layer writes a step's keys before it attends. So these pages can be
        # shared at once, even with a request of this same step.
        self.pool.cache_running(running.prefix_lock, self._keys_to_cache(running), table.pages(request_index))

        scoring, scored = (None, sequence.tokens[sequence.next_scored : min(stop + 1, len(sequence.request.prompt))])
        if len(scored):
            top_logprobs = sequence.request.params.logprobs or 0
            scoring = PromptScoring(sequence.next_scored - 1 - start, scored, top_logprobs)
            sequence.next_scored += len(scored)
        if is_last := stop == len(sequence.tokens):
            self._prefilling = None
            table.decoding[request_index] = True
        following = 0 if is_last else int(sequence.tokens[stop])
        media = tuple(each for each in sequence.request.media if each.start < stop and start < each.stop)
        rope_offset = sum(each.rope_offset for each in sequence.request.media if each.stop <= start)
        tokens = sequence.tokens[start:stop]
        return Chunk(request_index, start, tokens, is_last, scoring, following, media, shared, rope_offset)

    def _keys_to_cache(self, running: Running) -> Keys:
        sequence, request = running.sequence, running.sequence.request
        if sequence.saw_nan:
            return sequence.tokens[:0]
        has_sampled = int(self._table.known[running.request_index]) > len(request.prompt)
        return self._table.cached_keys(running.request_index, request.media, has_sampled and bool(request.grammar))

    def _preempt_least_urgent(self) -> None:
        """Preempt the newest request of the lowest priority, which will be recomputed later.

        The most urgent request is never preempted, and only a bounded number are admitted before a more urgent one. So
        every request finishes, unless others of higher priority keep coming.
        """
        running = min(self._running.values(), key=lambda each: each.sequence.urgency)
        running.sequence.preemptions += 1
        self._totals.preemptions += 1
        self._requeue(running)
        self._release_ended()

    def _requeue(self, running: Running) -> None:
        """Stop a running request, and put it back in the waiting queue with the tokens that it has so far."""
        request_id = running.sequence.request.id
        running.sequence.tokens = self._table.tokens[
            running.request_index, : self._table.known[running.request_index]
        ].copy()
        self._end(request_id)
        self._waiting.add(running.sequence)

    def _end(self, request_id: int) -> None:
        running = self._running.pop(request_id)
        if running is self._prefilling:
            self._prefilling = None
        self._table.decoding[running.request_index] = False
        self._ended.append(running)

    def _release_ended(self) -> None:
        """Free the request indices and pages of the ended requests that no step in flight uses."""
        if not self._ended:
            return
        busy = {request_index for step in self._in_flight for request_index in step.decode_rows.tolist()}
        busy |= {chunk.request_index for step in self._in_flight for chunk in step.chunks}
        for running in self._ended:
            if (request_index := running.request_index) not in busy:
                self.groups.release(request_index, running.prefix_lock, self._keys_to_cache(running))
                self._table.free_indices.append(request_index)
                self.adapter_slots.release(running.sequence.request.adapter)
                self._did_not_fit = self._refused = None
        self._ended = [running for running in self._ended if running.request_index in busy]
