"""Checks that a batch-invariant kernel gives a token the same bits in a step as in parts of that step."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from core.kernel_checks.attention.dense import AttentionCase
from core.kernel_checks.attention.paged import PagedCase
from core.kernel_checks.causes import NotRun
from core.kernel_checks.gemm.matrices import MatrixCase
from core.kernel_checks.recurrent.case import RecurrentCase


def check_matrix_invariance(case: MatrixCase, tokens: int) -> None:
    """Compare a linear or MoE kernel's step of `tokens` tokens with its later half, and with single tokens."""
    inputs = case.inputs(tokens)
    whole = case.run(*inputs)
    for first, stop in sorted({(0, 1), (tokens // 2, tokens), (tokens - 1, tokens)} - {(0, tokens)}):
        part = case.run(*(each[first:stop].clone() for each in inputs))
        _assert_same_bits(whole[first:stop], part, f"in a step of {tokens:,} tokens and in one of {stop - first:,}")


def check_attention_invariance(case: PagedCase, kernel: Any, prefill: Any) -> None:
    """Compare an attention kernel's batch with some of its sequences alone, and with their prefill in other chunks.

    `prefill` is the same backend's kernel for that phase, which may be `kernel` itself.
    """
    if not isinstance(case, AttentionCase):
        raise NotRun(f"core cannot check the batch invariance of {kernel.need.variant} attention")
    whole, starts = _attended(case, kernel), case.host.query_starts.tolist()
    for sequence, count in _compared_sequences(starts):
        own = whole[starts[sequence] : starts[sequence + 1]]
        alone = _attended(case.part(sequence, 0, count), kernel)
        _assert_same_bits(own, alone, f"in a batch of {len(starts) - 1} sequences and alone")
        for first, stop in _chunks(count):
            chunk = _attended(case.part(sequence, first, stop), prefill)
            _assert_same_bits(own[first:stop], chunk, _in_chunks(kernel, count, stop - first))


def check_recurrent_invariance(kernel: Any, prefill: Any, shapes: Sequence[tuple[int, int]]) -> None:
    """Compare a recurrent kernel's outputs and final states with those of `prefill`, for sequences alone in chunks."""
    whole, parts = RecurrentCase(kernel, shapes), RecurrentCase(prefill, shapes)  # Both draw the same layer.
    out, starts = whole.advance(), whole.query_starts
    for sequence, count in _compared_sequences(starts):
        for first, stop in _chunks(count):
            own = out[starts[sequence] + first : starts[sequence] + stop]
            _assert_same_bits(own, parts.advance_part(sequence, first, stop), _in_chunks(kernel, count, stop - first))
        _assert_same_bits(whole.ssm(sequence), parts.ssm(sequence), "in the state after a batch and after chunks")


def _attended(case: PagedCase, kernel: Any) -> Tensor:
    kernel.plan(case.host)
    case.run(kernel, out := case.new_out())
    return out


def _compared_sequences(query_starts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the index and the token count of a batch's first two sequences and of its last."""
    last = len(query_starts) - 2
    for index in sorted({0, min(1, last), last}):
        yield index, query_starts[index + 1] - query_starts[index]


def _chunks(count: int) -> list[tuple[int, int]]:
    """Cut a sequence's tokens at an odd place, which no tile ends at, and before the last token."""
    cuts = sorted({0, count // 3 | 1, count - 1, count})
    return list(pairwise(cuts))


def _in_chunks(kernel: Any, count: int, chunk: int) -> str:
    return f"in a {kernel.need.phase} of {count:,} tokens and in a prefill chunk of {chunk:,}"


def _assert_same_bits(first: Tensor, second: Tensor, where: str) -> None:
    if not torch.equal(first, second):
        differing, largest = int((first != second).sum()), float((first.float() - second.float()).abs().max())
        found = f"{differing:,} of {first.numel():,} values differ, by up to {largest:.2g}"
        raise AssertionError(f"it is not batch-invariant: {found}, {where}")
