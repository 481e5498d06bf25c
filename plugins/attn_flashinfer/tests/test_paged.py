"""The paged GQA backend: its page lists, its calls against FlashInfer's signatures, and its results on a GPU."""

from dataclasses import astuple, replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from core.api import E4M3, HostBatch
from core.backends.storage.paged import PagedCache
from core.testing import AttentionCase, assert_close, check_attention
from core.testing.kernels import attention_need, check_every_size, context, run_without_tokens
from core.testing.libraries import assert_call_fits
from core_attn_flashinfer.staging import page_lists, within_window

flashinfer = pytest.importorskip("flashinfer")
paged = pytest.importorskip("core_attn_flashinfer.paged")


def make_kernel(phase, prefill_kernel="auto", **shape):
    options = {"flashinfer_prefill_kernel": prefill_kernel}
    return paged.make_kernel(attention_need(phase, "bfloat16", **shape), context("bfloat16", options=options))


def test_page_lists_hold_each_sequences_own_pages():
    table = np.array([[0, 0, 0], [5, 9, 2], [7, 3, 0]], np.int32)
    batch = HostBatch(table, np.array([2, 0, 1]), np.array([4, 1, 9]), np.arange(4), captured=False)
    lists = page_lists(batch, 4, torch.device("cpu"))
    assert lists.indptr.tolist() == [0, 1, 2, 5]
    assert lists.indices.tolist() == [7, 0, 5, 9, 2]
    assert lists.last_page_len.tolist() == [4, 1, 1]


def test_a_window_leaves_out_the_pages_that_no_query_sees():
    table = np.array([[5, 9, 2, 4], [7, 3, 8, 6]], np.int32)
    # The first queries are at positions 12, 7 and 0, and each sees the three positions before it.
    batch = HostBatch(table, np.array([1, 0, 1]), np.array([13, 16, 2]), np.array([0, 1, 10, 12]), captured=False)
    trimmed = within_window(batch, 4, 4)
    lists = page_lists(trimmed, 4, torch.device("cpu"))
    assert trimmed.lengths.tolist() == [5, 12, 2]
    assert lists.indices.tolist() == [8, 6, 9, 2, 4, 7]
    assert lists.last_page_len.tolist() == [1, 4, 2]


def checked_against(real, calls):
    """A stand-in for a wrapper class that takes only what the real signatures and annotations allow."""

    def method(name):
        def call(self, **arguments):
            assert_call_fits(getattr(real, name), self, **arguments)
            if name == "plan" and hasattr(real, "_plan_impl"):  # Newer releases forward any keyword to it.
                assert_call_fits(real._plan_impl, self, **arguments)
            calls[name] = arguments
            if arguments.get("return_lse"):  # As if every query had eight keys of score 0 and value 1.
                return arguments["out"].fill_(1), torch.full(arguments["q"].shape[:2], 3.0)
            return None

        return call

    return type(real.__name__, (), {name: method(name) for name in ("__init__", "plan", "run")})


@pytest.fixture
def calls(monkeypatch):
    calls = {}
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    for name in ("BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"):
        monkeypatch.setattr(flashinfer, name, checked_against(getattr(flashinfer, name), calls))
    return calls


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_an_e4m3_cache_takes_fa2(calls, phase):
    kernel = make_kernel(phase, head_dim=128, kv_dtype=E4M3)
    kernel.plan(AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 5)]).host)
    assert calls["__init__"]["backend"] == "fa2"
    assert (calls["plan"]["q_data_type"], calls["plan"]["kv_data_type"]) == (torch.bfloat16, torch.float8_e4m3fn)


@pytest.mark.parametrize(("device", "backend"), [("sm90", "auto"), ("sm100", "fa2")])
def test_only_on_sm90_does_the_library_choose_its_kernel(calls, device, backend):
    make_kernel("prefill", head_dim=128, device=device)
    assert calls["__init__"]["backend"] == backend


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_an_empty_step_does_not_reach_the_library(calls, phase):
    run_without_tokens(make_kernel(phase, head_dim=64), PagedCache)
    assert list(calls) == ["__init__"]


@pytest.mark.parametrize(("phase", "captured"), [("prefill", False), ("decode", False), ("decode", True)])
@pytest.mark.parametrize(("window", "window_left"), [(0, -1), (8, 7)])
def test_calls_fit_the_real_signatures(calls, phase, captured, window, window_left):
    kernel = make_kernel(phase, head_dim=64, window=window)
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 5), (1, 40)])
    kernel.plan(replace(case.host, captured=captured))
    kernel.run(case.queries, case.cache, case.batch, case.queries.clone())
    assert calls["__init__"].get("use_cuda_graph", False) == captured
    assert calls["plan"]["window_left"] == window_left
    assert calls["run"]["q"] is case.queries


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_kv_scales_go_to_the_library_and_sinks_use_its_log_sum_exp(calls, phase):
    kernel = make_kernel(phase, head_dim=64, kv_dtype=E4M3, kv_scaled=True, sinks=True)
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 5)])
    kernel.plan(case.host)
    case.run(kernel, out := case.new_out())
    assert (calls["run"]["k_scale"], calls["run"]["v_scale"]) == astuple(case.layer.kv_scales)
    assert_close(out, (8 / (8 + case.layer.sinks.exp()))[None, :, None].expand(out.shape))


def test_the_stand_in_rejects_none_for_a_number():
    wrapper = checked_against(flashinfer.BatchDecodeWithPagedKVCacheWrapper, {})(float_workspace_buffer=torch.ones(1))
    tensors = dict.fromkeys(["indptr", "indices", "last_page_len"], torch.ones(1))
    with pytest.raises(AssertionError, match="page_size"):
        wrapper.plan(**tensors, num_qo_heads=1, num_kv_heads=1, head_dim=64, page_size=None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("prefill_kernel", "shape"),
    [
        ("auto", {"head_dim": 128, "kv_heads": 8, "group_size": 4}),
        ("auto", {"head_dim": 128, "kv_heads": 4, "group_size": 7, "page_size": 1}),
        ("fa2", {"head_dim": 64, "kv_heads": 3, "group_size": 3}),
        ("fa2", {"head_dim": 256, "window": 100}),
        ("auto", {"head_dim": 128, "sinks": True}),
        ("auto", {"head_dim": 128, "kv_dtype": E4M3, "kv_scaled": True}),
    ],
    ids=str,
)
def test_attention_matches_the_formula(prefill_kernel, shape):
    prefills = [(1, 1), (7, 7), (1031, 2500), (517, 517), (1, 65)]
    check_attention(make_kernel("prefill", prefill_kernel, **shape), PagedCache, prefills)
    check_attention(make_kernel("decode", **shape), PagedCache, [(1, 1 + 37 * n) for n in range(67)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [{"head_dim": 128}, {"head_dim": 256, "group_size": 4, "window": 512}], ids=str)
def test_a_replay_follows_the_latest_plan(shape):
    kernel = make_kernel("decode", **shape)
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 3000), (1, 17), (1, 600)])
    out, graph = case.queries.new_empty(case.queries.shape), torch.cuda.CUDAGraph()
    kernel.plan(replace(case.host, lengths=np.ones(3, np.int32), captured=True))
    with torch.cuda.graph(graph):
        kernel.run(case.queries, case.cache, case.batch, out)
    kernel.plan(replace(case.host, captured=True))
    graph.replay()
    assert_close(out, case.expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", ["bfloat16", E4M3])
@pytest.mark.parametrize(("phase", "replay"), [("prefill", False), ("decode", False), ("decode", True)])
def test_every_size(phase, replay, kv_dtype):
    check_every_size(make_kernel(phase, head_dim=128, group_size=4, kv_dtype=kv_dtype), PagedCache, replay)
