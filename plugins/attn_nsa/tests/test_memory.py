"""Memory use on a 128k-token prompt.

One chunk's index scores would take 4 GiB, and 64 times that before the sum over heads.
"""

from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from core.api import AttentionBatch, HostBatch, IndexQueries
from core_attn_nsa import SCRATCH_BYTES, gathered, indexer, masked
from core_attn_nsa.cache import SparseCache
from core_attn_nsa.passes import plan_passes

from .sparse import NSA, SMALL, sparse_kernel, sparse_need

PROMPT = 2**17


class Allocations(TorchDispatchMode):
    """Records the size of the largest tensor that any operation allocates."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not any(each.alias_info for each in function._schema.returns):
            made = [each for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)]
            self.largest = max([self.largest, *(each.nbytes for each in made)])
        return result


def largest_allocation(kernel, shapes):
    need, (counts, lengths) = kernel.need, np.array(shapes, np.int32).T.copy()
    table = np.arange(PROMPT // need.page_size, dtype=np.int32)[None]
    arrays = table, np.zeros_like(lengths), lengths, np.append(0, counts.cumsum()).astype(np.int32)
    tokens, device = int(counts.sum()), kernel.context.device

    def zeros(*shape):
        return torch.zeros(shape, dtype=kernel.context.dtype, device=device)

    weights, plain = zeros(tokens, need.index_heads), need.head_dim - need.rope_dim
    index = IndexQueries(
        zeros(*weights.shape, need.index_dim), weights, zeros(tokens).int(), zeros(1, need.rope_dim).float()
    )
    matrices = zeros(need.heads, plain, need.latent_dim), zeros(need.heads, need.value_dim, need.latent_dim)
    queries, out = zeros(tokens, need.heads, need.head_dim), zeros(tokens, need.heads, need.value_dim)
    cache = SparseCache(need, kernel.context, table.size)
    batch = AttentionBatch(*(torch.tensor(each, device=device) for each in arrays))
    with Allocations() as allocations:
        kernel.plan(HostBatch(*arrays, captured=False))
        kernel.run(queries, lambda: index, cache, *matrices, batch, out)
    return allocations.largest


def test_torch_scores_the_end_of_the_prompt_in_blocks():
    kernel = sparse_kernel("torch", sparse_need("prefill", "float32", **SMALL | {"latent_dim": 32}))
    assert 0 < largest_allocation(kernel, [(32, PROMPT)]) <= 2**24  # Unblocked, the scores are 2**29 bytes.


@pytest.fixture
def launches(monkeypatch):
    """Mock the kernels and GEMMs, which allocate nothing. Returns the launches of the top-k selection kernel."""
    monkeypatch.setattr(torch, "bmm", lambda first, second, out: out)
    for module, names in {
        indexer: ["score", "select"],
        gathered: ["attend", "merge"],
        masked: ["attend", "line_up"],
    }.items():
        for name in names:
            monkeypatch.setattr(module, name, MagicMock())
    return indexer.select.__getitem__.call_args_list


@pytest.mark.parametrize(
    ("phase", "heads", "shapes"),
    [
        ("prefill", 16, [(8192, PROMPT)]),
        ("prefill", 16, [(4096, 16384), (4000, 4000), (8, PROMPT)]),
        ("prefill", 128, [(1024, 5000), (1024, PROMPT)]),
        ("verify", 16, [(4, PROMPT)] * 256),
    ],
    ids=["last-chunk", "mixed", "all-heads", "verify"],
)
def test_triton_works_through_v32s_sizes_within_its_declared_workspace(launches, phase, heads, shapes):
    kernel = sparse_kernel("triton", sparse_need(phase, heads=heads), context_length=PROMPT)
    assert largest_allocation(kernel, shapes) < 2**22
    assert kernel._scratch._bytes.nbytes <= SCRATCH_BYTES == NSA.workspace_bytes
    assert sum(call.args[0][0] for call in launches) == sum(queries for queries, _ in shapes)
    assert len(launches) > 1


@pytest.mark.parametrize(
    ("shapes", "forms"),
    [
        ([(4, 700), *[(560, 560)] * 14], [False, True]),
        ([(60, 60), (1, 600)] * 50, [True, False]),
        ([(4000, 4000), (8, 40_000), (4000, 4000)], [True, False, True]),
    ],
    ids=["small-savings-add-up", "but-do-not-multiply-passes", "a-long-prefix-between-prompts"],
)
def test_a_step_changes_form_only_where_it_pays(shapes, forms):
    counts, lengths = np.array(shapes, np.int32).T
    batch = HostBatch(None, lengths * 0, lengths, np.append(0, counts.cumsum()), captured=False)
    assert [each.masks for each in plan_passes(sparse_need("prefill"), batch, lambda each: True)] == forms


def test_every_chunk_of_the_prompt_is_split_into_passes_that_fit():
    kernel = sparse_kernel("triton", sparse_need("prefill"))
    table, row = np.zeros((1, PROMPT // 16), np.int32), np.zeros(1, np.int32)
    forms = []
    for length in range(8192, PROMPT + 1, 8192):
        kernel.plan(HostBatch(table, row, np.array([length], np.int32), np.array([0, 8192], np.int32), False))
        assert torch.cat([each.lengths for each in kernel._passes]).tolist() == list(range(length - 8191, length + 1))
        assert all(4 * len(each.lengths) * each.longest < SCRATCH_BYTES for each in kernel._passes)
        forms.append(kernel._passes[0].tiles is not None)
    assert forms[0] and not forms[-1] and forms == sorted(forms, reverse=True)
