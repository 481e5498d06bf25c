"""Tests the padding and buffers of decode graphs, with a fake CUDA graph that replays only what it recorded."""

import gc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from core.engine.runner.graphs import DecodeGraphs


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **kwargs or {})))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            result.copy_(operator(*args, **kwargs))

    def pool(self):
        return None


@pytest.mark.parametrize(
    ("rows", "least", "padded", "captured"),
    [([7], 0, 1, True), ([7, 5, 6], 0, 4, True), ([7], 2, 2, True), ([], 3, 4, True), ([3], 5, 5, False)],
)
def test_a_step_gets_its_own_requests_results_from_the_smallest_graph(rows, least, padded, captured, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool: graph)
    steps, planned = torch.zeros(10, dtype=torch.int32), []

    def decode(rows):
        steps.index_add_(0, rows, torch.ones_like(rows))
        return rows[:, None] * torch.ones(3), rows + 100

    graphs = DecodeGraphs((1, 2, 4), 3, torch.device("cpu"), decode, lambda *arguments: planned.append(arguments))
    graphs.run(np.array([1, 2, 8, 9], np.int32), np.full(4, 50, np.int32), 0)
    steps.zero_()
    wide, narrow = graphs.run(np.array(rows, np.int32), np.full(len(rows), 50, np.int32), least)

    padding = padded - len(rows)
    assert (wide.tolist(), narrow.tolist()) == ([[row] * 3 for row in rows], [row + 100 for row in rows])
    assert steps.tolist() == np.bincount(rows + [0] * padding, minlength=10).tolist()
    assert [np.asarray(each).tolist() for each in planned[-1]] == [
        rows + [0] * padding,
        [50] * len(rows) + [3] * padding,
        captured,
    ]


def test_no_garbage_collection_can_free_another_graph_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool: graph)
    collecting = []

    def decode(rows):
        collecting.append(gc.isenabled())
        return [rows + 1]

    DecodeGraphs((1,), 1, torch.device("cpu"), decode, lambda *_: None)
    assert collecting == [True, False]  # The warm-up, then the capture.
    assert gc.isenabled()
