"""The top-k selection kernel against a stable sort, on scores that random weights would never give."""

import pytest
import torch

from core.testing.kernels import DEVICE, HALF, context
from core_attn_nsa.indexer import Indexer, Queries
from core_attn_nsa.reference import _ranks

from .sparse import SMALL, sparse_need

SCORES = {
    "random": lambda n: torch.randn(n),
    "negative": lambda n: -torch.rand(n) - 1,
    "rising": lambda n: torch.arange(n) - n / 2,
    "few-values": lambda n: torch.randint(-3, 3, (n,)).float(),
    "signed-zeros": lambda n: torch.randn(n) * 0,
    "infinite": lambda n: torch.randn(n).where(torch.rand(n) < 0.05, -torch.inf),
    # The best scores crowd into a few lanes, so a threshold taken from each lane's best filters little.
    "periodic": lambda n: torch.rand(n) + 10 * (torch.arange(n) % 128 < 23),
}


def check_selection(kind, topk, lengths):
    torch.manual_seed(0)
    indexer = Indexer(sparse_need("decode", **SMALL | {"index_topk": topk, "page_size": 1}), context(HALF))
    rows, longest = [SCORES[kind](length) for length in lengths], max(lengths)
    scores = torch.full((len(rows), indexer._score_stride(longest)), torch.nan, device=DEVICE)
    for padded, row in zip(scores, rows, strict=True):
        padded[: len(row)] = row
    table = torch.arange(longest, dtype=torch.int32, device=DEVICE)[None]
    queries = Queries(table, table.new_zeros(len(rows)), table.new_tensor(lengths), 1, longest)
    picks, counts = table.new_zeros(len(rows), topk), table.new_zeros(len(rows))
    mask = table.new_zeros(len(rows), indexer._mask_stride(longest))
    indexer._choose(queries, scores, picks, counts, None)
    indexer._choose(queries, scores, None, None, mask)
    bits = (mask.cpu()[:, :, None] >> torch.arange(32) & 1).flatten(1)
    for row, own_picks, count, own_bits in zip(rows, picks.tolist(), counts.tolist(), bits, strict=True):
        expected = sorted(row.argsort(descending=True, stable=True)[:topk].tolist())
        assert (own_picks, count) == (expected + [-1] * (topk - len(expected)), len(expected))
        assert own_bits.nonzero().flatten().tolist() == (expected if len(row) > topk else [])


@pytest.mark.parametrize("kind", SCORES)
def test_the_best_are_selected_and_ties_go_to_the_earlier(kind):
    check_selection(kind, 24, [24, 70, 670 if kind == "periodic" else 140])


@pytest.mark.parametrize("kind", SCORES)
def test_torch_ranks_scores_in_the_same_way(kind):
    row = SCORES[kind](300)
    assert torch.equal(
        _ranks(row, torch.arange(300)).argsort(descending=True), row.argsort(descending=True, stable=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SCORES)
def test_selection_on_the_gpu(kind):
    check_selection(kind, 2048, [1, 17, 1031, 2048, 2049, 4099, 8192, 8193, 163840])
