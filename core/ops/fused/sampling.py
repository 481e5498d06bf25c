"""Triton kernels that sample with top-k, top-p and min-p, without a sort.

Adding Gumbel noise to the scaled logits and taking the largest samples from their softmax, and doing so within any
subset samples from that subset. So the winner over the whole vocabulary is tried first. If the filters reject it, they
reject every less likely token too, and the winner among the likelier tokens is tried next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.api.kernels.launch import await_inputs, launches_early
from core.ops import sampling_tables as column
from core.ops.sampling_tables import SamplingTables

_BLOCK = 4096

_KNOBS = tl.constexpr(column.KNOBS)
_TEMPERATURE = tl.constexpr(column.TEMPERATURE)
_TOP_K = tl.constexpr(column.TOP_K)
_TOP_P = tl.constexpr(column.TOP_P)
_LOG_MIN_P = tl.constexpr(column.LOG_MIN_P)
_FREQUENCY = tl.constexpr(column.FREQUENCY)
_PRESENCE = tl.constexpr(column.PRESENCE)
_REPETITION = tl.constexpr(column.REPETITION)
_PENALIZED = tl.constexpr(column.PENALIZED)
_BIASED = tl.constexpr(column.BIASED)
_MIN_LENGTH = tl.constexpr(column.MIN_LENGTH)
_STOPS = tl.constexpr(column.STOPS)
_HELD_OFF = tl.constexpr(column.HELD_OFF)


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    counters = tokens.to(tl.uint32)
    zeros = counters * 0
    bits, _, _, _ = tl.philox(seed, counters, zeros + position.to(tl.uint32), zeros, zeros)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from uniforms near 0, where 1 - u would round their digits away.
    exponential = tl.where(uniform < 1e-3, uniform + 0.5 * uniform * uniform, -tl.log(1 - uniform))
    return -tl.log(exponential)


@triton.jit
def _scan_blocks(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    knobs_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    occurrences_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    stop_tokens_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    noisy_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    MAX_STOPS: tl.constexpr,
) -> None:
    """Apply penalties, temperature and noise to one block of one request's logits, and summarize the block.

    The summary is its winning token, that token's score, its largest scaled logit, and its probability mass.
    """
    await_inputs(BRIEF=True)
    index = tl.program_id(0).to(tl.int64)
    block = index * tl.num_programs(1) + tl.program_id(1)
    request_index = tl.load(rows_ptr + index).to(tl.int64)
    knobs = knobs_ptr + request_index * _KNOBS
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    scores = tl.load(logits_ptr + index * VOCAB + tokens, inside, other=-float("inf")).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))  # A maximum would pass over NaN.
    if tl.load(knobs + _PENALIZED) != 0:
        seen = tl.load(occurrences_ptr + request_index * VOCAB + tokens, inside, other=0)
        repetition = tl.load(knobs + _REPETITION)
        scores = tl.where(seen > 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores -= tl.load(knobs + _FREQUENCY) * (seen // 2) + tl.load(knobs + _PRESENCE) * (seen > 1)
    if tl.load(knobs + _BIASED) != 0:
        scores += tl.load(biases_ptr + request_index * VOCAB + tokens, inside, other=0.0)
    position = tl.load(positions_ptr + index)
    if position.to(tl.float32) < tl.load(knobs + _MIN_LENGTH):
        remaining = tl.load(knobs + _STOPS).to(tl.int32)
        while remaining > 0:
            remaining -= 1
            stop = tl.load(stop_tokens_ptr + request_index * MAX_STOPS + remaining)
            scores = tl.where(tokens == stop, tl.minimum(scores, _HELD_OFF), scores)
    temperature = tl.load(knobs + _TEMPERATURE)
    if temperature != 0:
        scaled = scores / temperature
        scores = scaled + _gumbel_noise(tl.load(seeds_ptr + request_index), position, tokens)
        tl.store(scaled_ptr + index * VOCAB + tokens, scaled, inside)
        tl.store(noisy_ptr + index * VOCAB + tokens, scores, inside)
        peak = tl.maximum(tl.max(scaled), -1e30)
        tl.store(summaries_ptr + 3 * block + 1, peak)
        tl.store(summaries_ptr + 3 * block + 2, tl.sum(tl.exp(scaled - peak)))
    best, winner = tl.max(scores, 0, return_indices=True)
    tl.store(summaries_ptr + 3 * block, best)
    tl.store(winners_ptr + block, tl.minimum(tl.program_id(1) * BLOCK + winner, VOCAB - 1))


@triton.jit
def _choose(
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    knobs_ptr: tl.tensor,
    occurrences_ptr: tl.tensor,
    faults_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    noisy_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    out_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Pick one request's token from its blocks' winners, and try likelier tokens until one passes the filters."""
    await_inputs(BRIEF=True)
    index = tl.program_id(0).to(tl.int64)
    request_index = tl.load(rows_ptr + index).to(tl.int64)
    knobs = knobs_ptr + request_index * _KNOBS
    blocks = tl.arange(0, PADDED_BLOCKS)
    real = blocks < BLOCKS
    summaries = summaries_ptr + 3 * (index * BLOCKS + blocks)
    best, best_block = tl.max(tl.load(summaries, real, other=-float("inf")), 0, return_indices=True)
    token = tl.load(winners_ptr + index * BLOCKS + tl.minimum(best_block, BLOCKS - 1))
    if tl.abs(best) == float("inf"):
        tl.store(
            faults_ptr + request_index, tl.minimum(tl.load(faults_ptr + request_index), tl.load(positions_ptr + index))
        )

    top_k, top_p, log_min_p = tl.load(knobs + _TOP_K), tl.load(knobs + _TOP_P), tl.load(knobs + _LOG_MIN_P)
    filtered = (top_k < VOCAB) | (top_p < 1) | (log_min_p > -float("inf"))
    if filtered & (tl.load(knobs + _TEMPERATURE) != 0):
        peaks = tl.load(summaries + 1, real, other=-float("inf"))
        peak = tl.max(peaks)
        mass_limit = top_p * tl.sum(tl.load(summaries + 2, real, other=0.0) * tl.exp(peaks - peak))
        undecided = tl.load(scaled_ptr + index * VOCAB + token) < peak
        while undecided:
            pivot = tl.load(scaled_ptr + index * VOCAB + token)
            counts, masses = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
            scores, successors = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
            for start in range(0, VOCAB, BLOCK):
                tokens = start + tl.arange(0, BLOCK)
                scaled = tl.load(scaled_ptr + index * VOCAB + tokens, tokens < VOCAB, other=-float("inf"))
                noisy = tl.load(noisy_ptr + index * VOCAB + tokens, tokens < VOCAB, other=-float("inf"))
                likelier = scaled > pivot
                counts += likelier.to(tl.int32)
                masses += tl.where(likelier, tl.exp(scaled - peak), 0.0)
                leads = likelier & (noisy > scores)
                scores, successors = tl.where(leads, noisy, scores), tl.where(leads, tokens, successors)
            rank = tl.sum(counts)
            passes = (rank < top_k) & (tl.sum(masses) < mass_limit) & (pivot - peak >= log_min_p)
            undecided = (rank > 0) & ~passes
            if undecided:
                token = tl.max(tl.where(scores == tl.max(scores), successors, 0))
    if tl.load(knobs + _PENALIZED) != 0:
        tl.atomic_add(occurrences_ptr + request_index * VOCAB + token, 2)
    tl.store(out_ptr + index, token)


def sample(logits: Tensor, rows: Tensor, positions: Tensor, tables: SamplingTables) -> Tensor:
    count, vocab = logits.shape
    block = min(_BLOCK, triton.next_power_of_2(vocab))
    blocks = triton.cdiv(vocab, block)
    scaled, noisy = (torch.empty_like(logits, dtype=torch.float32) for _ in range(2))
    summaries = scaled.new_empty((count, blocks, 3))
    winners = scaled.new_empty((count, blocks), dtype=torch.int32)
    tokens = winners.new_empty(count)
    scratch = scaled, noisy, summaries, winners
    _scan_blocks[count, blocks](
        logits, rows, positions, tables.knobs, tables.seeds, tables.occurrences, tables.biases, tables.stop_tokens,
        *scratch, VOCAB=vocab, BLOCK=block, MAX_STOPS=tables.stop_tokens.shape[1], num_warps=8,
        launch_pdl=launches_early(),
    )  # fmt: skip
    _choose[(count,)](
        rows, positions, tables.knobs, tables.occurrences, tables.faults, *scratch, tokens,
        VOCAB=vocab, BLOCK=block, BLOCKS=blocks, PADDED_BLOCKS=triton.next_power_of_2(blocks), num_warps=16,
        launch_pdl=launches_early(),
    )  # fmt: skip
    return tokens
