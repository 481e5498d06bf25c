"""Kernels that are right for one layer and one call, but not when every layer and step shares them."""

import pytest

from tests.testing.planted import LINEAR, SMALL_HEADS, failed_checks, failures

EXPANDED = "weights.dequantize(weights.tensors).to(self.context.dtype), weights.bias"
EXPERTS = "        topk_ids, topk_weights ="


def reusing(result):
    return f"        result = {result}\n        return vars(self).setdefault(f'out{{len(x)}}', result).copy_(result)\n"


@pytest.mark.parametrize(
    ("kind", "edits"),
    [
        ("quant", (f"return {EXPANDED}", f"self.kept = {EXPANDED}", "bias = weights\n", "bias = self.kept\n")),
        ("quant", ("bias = weights\n", "bias = vars(self).setdefault('first', weights)\n")),
        ("moe", ("return weights\n", "self.kept = weights\n", EXPERTS, f"        weights = self.kept\n{EXPERTS}")),
    ],
)
def test_weights_kept_on_self(scaffold, kind, edits):
    failed, first = failures(scaffold(kind, *edits), case="")
    assert failed_checks(failed) == {"two layers on one kernel"} and "a layer's weights on self" in first.message


@pytest.mark.parametrize(("kind", "result"), [("quant", "linear(x, matrix, bias)"), ("moe", "out.to(x.dtype)")])
def test_a_reused_output_buffer(scaffold, kind, result):
    failed, first = failures(scaffold(kind, f"        return {result}\n", reusing(result)), case="")
    assert failed_checks(failed) == {"results outlast later calls"} and "reuses its output buffer" in first.message


def test_a_kernel_that_is_simply_wrong_is_accused_of_nothing_else(scaffold):
    _, first = failures(scaffold("quant", LINEAR, LINEAR.replace("(x,", "(-x,")), case="")
    assert first.message.startswith("1 of 1 tokens differ")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("batch.lengths.tolist()", "batch.lengths", "keeps the HostBatch arrays"),
        ("batch.query_starts.tolist()", "batch.query_starts", "keeps the HostBatch arrays"),
        ("starts.tolist()\n", "starts.tolist()\n        batch.page_table[:] = 0\n", "wrote to the HostBatch's page_t"),
    ],
)
def test_attention_that_treats_the_host_batch_as_its_own(scaffold, old, new, cause):
    assert cause in failures(scaffold("attention", *SMALL_HEADS, old, new), case="")[1].message


def test_attention_that_keeps_the_first_layers_cache_for_a_step(scaffold):
    forget = "starts.tolist()\n", "starts.tolist()\n        self.kept = None\n"
    keep = "        tables =", "        cache = self.kept = self.kept or cache\n        tables ="
    failed, first = failures(scaffold("attention", *SMALL_HEADS, *forget, *keep), case="")
    assert failed_checks(failed) == {"two layers on one plan"} and "cache or weights on self" in first.message
