"""`core verify` catches a backend that declares `updatable` or `adaptive`, but is not."""

import pytest

from core.backends.torch import attention
from core.testing import verify
from tests.testing.planted import failed_checks, failures

UPDATABLE = "has_run_on=set()", "updatable=True, has_run_on=set()"
ADAPTIVE = "has_run_on=set()", "adaptive=True, has_run_on=set()"
UPDATED, SHORTENED = "weights updated in place", "shortened and skipped drafts"
MATRIX = "weights.dequantize(weights.tensors).to(self.context.dtype)"
UNPACK = "matrix, bias = weights\n"
ONCE = "vars(self).setdefault('kept', {{}}).setdefault(id({0}), ({0}, __import__('copy').deepcopy({0})))[1]"
"""An expression for a copy that is made on first use, and kept."""
BY_ADDRESS = (
    'graph="device_lengths"',
    'graph="none"',
    f"return {MATRIX}, weights.bias",
    f"vars(self).setdefault('all', []).append(matrix := {MATRIX})\n"
    "        return matrix, weights.bias, __import__('torch').tensor(matrix.data_ptr())",
    UNPACK,
    "_, bias, address = weights\n        matrix = next(each for each in self.all if each.data_ptr() == address)\n",
)
CHAIN = """    def propose_chain(self, requests, count):
        return self.propose(requests).tokens[:, :count]

    def after_verify("""
ANY_DEPTH = "self._before[requests.rows] = before", "self._before[requests.rows, : before.shape[1]] = before"


def passed(name, case):
    (report,) = verify(name, case=case)
    assert not report.failed, str(report)
    return {claim.name for claim in report.offers[0].claims if claim.status == "passed"}


@pytest.mark.parametrize(
    ("kind", "edits", "cause"),
    [
        ("quant", (UNPACK, f"matrix, bias = {ONCE.format('weights')}\n"), "must keep nothing"),
        ("quant", BY_ADDRESS, "no address"),
        ("quant", (", weights.bias\n", ", weights.bias, object()\n", "bias = weights", "bias, _ = weights"), "closure"),
        ("moe", ("        topk_ids, ", f"        weights = {ONCE.format('weights')}\n        topk_ids, "), "must keep"),
        ("recurrent", ("need = self.need\n", f"need, weights = self.need, {ONCE.format('weights')}\n"), "must keep"),
    ],
    ids=["copy", "address", "opaque", "moe", "recurrent"],
)
def test_a_kernel_that_keeps_its_old_weights(scaffold, kind, edits, cause):
    case = "phase=decode" if kind == "recurrent" else ""
    failed, first = failures(scaffold(kind, *UPDATABLE, *edits), case=case)
    assert failed_checks(failed) == {UPDATED} and cause in first.message


def test_updates_are_tried_only_where_they_are_claimed(scaffold):
    assert UPDATED in passed(scaffold("quant", *UPDATABLE), "")
    assert UPDATED not in passed(scaffold("quant", *BY_ADDRESS), "")
    assert UPDATED not in passed(scaffold("quant", *UPDATABLE, "bias=ANY,", "bias=ANY, updatable=False,"), "")


def test_mla_that_keeps_a_copy_of_its_matrices(monkeypatch):
    run, kept = attention.TorchMLA.run, {}

    def with_copies(self, queries, cache, w_k, w_v, *rest):
        run(self, queries, cache, w_k, kept.setdefault(w_v, w_v.clone()), *rest)

    monkeypatch.setattr(attention.TorchMLA, "run", with_copies)
    failed, first = failures("attention:torch", offer=2, case="head_dim=40,phase=decode")
    assert failed_checks(failed) == {UPDATED} and "must keep nothing" in first.message


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (ANY_DEPTH, "NotImplementedError"),
        pytest.param(("    def after_verify(", CHAIN), "RuntimeError", marks=pytest.mark.slow),
    ],
    ids=["no propose_chain", "one depth"],
)
def test_a_worker_that_takes_only_whole_drafts(scaffold, edits, cause):
    failed, first = failures(scaffold("speculative", *ADAPTIVE, *edits), case="")
    assert failed_checks(failed) == {SHORTENED} and cause in first.message and "declares `adaptive`" in first.message


@pytest.mark.slow
def test_a_worker_that_takes_any_draft(scaffold):
    assert SHORTENED in passed(scaffold("speculative", *ADAPTIVE, *ANY_DEPTH, "    def after_verify(", CHAIN), "")
