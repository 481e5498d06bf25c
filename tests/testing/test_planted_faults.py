"""`core verify` finds each fault that is planted in a plugin from `core new-plugin`, which passes without it."""

import shlex

import pytest

from core.testing import assert_verified, verify
from tests.testing.planted import LINEAR, NARROW, SMALL_HEADS, failures

WITH_WINDOW = 'graph="none",', 'graph="none", window=ANY,'
CAPTURED = 'graph="none",', 'graph="host_planned",'
# Fixed shapes, so that a graph can hold it. Each case below says where `lengths` comes from.
ON_THE_DEVICE = (
    "            pages = tables[index, : -(-length // self.need.page_size)]\n",
    "            pages, real, length = tables[index], LENGTH, tables.shape[1] * self.need.page_size\n",
    "positions[start - stop :, None] - positions",
    "(real + torch.arange(start - stop, 0, device=queries.device))[:, None] - positions",
)


def overrun(tokens):
    """Return kernel source that writes one element past its output at this token count, as a faulty GPU kernel can."""
    return (
        "        out = x.new_empty((len(x), len(matrix))).copy_(linear(x, matrix, bias))\n"
        f"        if len(x) == {tokens}:\n"
        "            out.as_strided([out.numel() + 1], [1])[-1] = 0\n"
        "        return out\n"
    )


def test_gate_and_up_swapped(scaffold):
    failed, first = failures(scaffold("moe", "gate, up =", "up, gate ="), case="")
    assert {"one token", "17 tokens", "1,031 tokens"} <= failed.keys() and "no tokens" not in failed
    assert "differ from the reference" in first.message


def test_a_claimed_window_ignored(scaffold, core):
    name = scaffold("attention", *WITH_WINDOW, *SMALL_HEADS, '{"prefill", "decode", "verify"}', '"decode"')
    failed, first = failures(name)
    assert {claim: values for claim, values in failed.items() if values} == {"window": ["20", "150", "2100"]}
    assert "--case window=20" in first.command
    status, output, _ = core(shlex.join(shlex.split(first.command)[1:]))
    assert status == 1 and "FAILED   window" in output and first.command in output


def test_a_window_honoured_in_one_phase_only(scaffold):
    honoured = 'visible = (distances >= 0) & (distances < (self.need.phase != "verify" and self.need.window or length))'
    name = scaffold("attention", *WITH_WINDOW, *SMALL_HEADS, "visible = distances >= 0", honoured, '"prefill", ', "")
    failed, first = failures(name)
    assert failed["window"][:2] == ["20", "150"] and "phase=verify,window=20" in first.command


def test_a_write_past_the_output_at_1031_tokens(scaffold):
    failed, first = failures(scaffold("quant", LINEAR, overrun(1031)), case="")
    assert {claim for claim, values in failed.items() if not values} == {"1,031 tokens", "no stray writes"}
    assert "bytes were written past a tensor of shape [1031, 256]" in first.message


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("attention", "        tables =", "        cache.values[0] = 1\n        tables =", "in or around the cache"),
        ("moe", "        return out.to", "        x.zero_()\n        return out.to", "in or around its inputs"),
    ],
)
def test_a_write_to_what_is_only_to_be_read(scaffold, kind, old, new, message):
    failed, first = failures(scaffold(kind, old, new), case="")
    assert "no stray writes" in failed and message in first.message


def test_a_claimed_routing_method_computed_wrongly(scaffold):
    """The kernel adds the routing bias to the top-k weights. The bias should affect only which experts are chosen."""
    biased = (
        "        if weights.routing_bias is not None:\n"
        "            topk_weights = (router_logits.sigmoid() + weights.routing_bias).gather(1, topk_ids.long())\n"
        "            topk_weights *= self.need.routed_scale / topk_weights.sum(dim=1, keepdim=True)\n"
        "        out = torch.zeros_like"
    )
    failed, first = failures(
        scaffold("moe", *NARROW, "hidden=ANY", "hidden=32", "        out = torch.zeros_like", biased)
    )
    assert {claim: values for claim, values in failed.items() if values} == {"routing": ["sigmoid_biased"]}
    assert "--case routing=sigmoid_biased" in first.command


@pytest.mark.parametrize("where", ["anywhere", pytest.param("in a real graph", marks=pytest.mark.gpu)])
def test_stale_lengths_under_graph_replay(scaffold, where):
    def reading(source):
        return scaffold("attention", *CAPTURED, *SMALL_HEADS, *ON_THE_DEVICE, "LENGTH", source)

    assert_verified(reading("batch.lengths[index]"), case="phase=decode")
    failed, first = failures(reading("length"), case="phase=decode")
    assert [claim for claim, values in failed.items() if not values] == [first.check]
    assert first.check == "graph replay" if where == "in a real graph" else first.check.startswith("graph replay")
    assert "differ from the reference" in first.message


def test_a_claim_of_device_lengths_that_needs_the_host_lengths(scaffold):
    name = scaffold("attention", 'graph="none",', 'graph="device_lengths",')
    assert failures(name, case="phase=decode")[1].check == "one sequence"


def test_a_captured_kernel_that_waits_for_the_device(scaffold, core):
    name = scaffold("quant", LINEAR, f"        bool(x.sum())\n{LINEAR}")
    status, output, _ = core(f"verify {name} --case bias=true --device cpu")
    assert status == 1 and "reads a tensor's values on the host" in output


def test_an_error_inside_torch_is_placed_at_the_backends_own_line(scaffold, tmp_path):
    _, first = failures(scaffold("quant", "linear(x, matrix,", "linear(x, matrix[:, 1:],"), case="")
    (source,) = tmp_path.glob("*/core_*/kernel.py")
    (line,) = [number for number, text in enumerate(source.read_text().splitlines(), 1) if "matrix[:, 1:]" in text]
    assert first.message.startswith("RuntimeError") and first.message.endswith(f"kernel.py:{line})")


def test_a_case_outside_the_offer_is_not_run_and_says_why(scaffold):
    (report,) = verify(scaffold("attention"), case="window=20")
    assert report.offers[0].obstacle == "it does not offer window 20 (it takes 0)"


def test_a_worker_that_accepts_a_wrong_token(scaffold):
    """Core accepts tokens, so a worker can only get this wrong by writing its draft token over the verify result."""
    name = scaffold(
        "speculative",
        "        return DraftTokens(",
        "        self._drafted = chain[1]\n        return DraftTokens(",
        "        before =",
        "        verified.tokens[:, 0] = self._drafted\n        before =",
    )
    failed, first = failures(name, case="")
    assert "lossless output" in failed and "but the target's greedy choice is" in first.message


def test_a_worker_that_returns_too_many_draft_tokens_is_told_the_shape(scaffold):
    _, first = failures(scaffold("speculative", "chain[1:], dim=1)", "chain, dim=1)"), case="")
    assert "propose must return tokens of [requests, draft_tokens - 1]" in first.message


def test_a_kernel_that_returns_nothing_is_told_so(scaffold):
    _, first = failures(scaffold("quant", "return linear(", "linear("), case="")
    assert "run must return a tensor, not NoneType" in first.message


def test_a_worker_that_only_drafts_badly_is_lossless(scaffold):
    assert_verified(scaffold("speculative", "chain[1:], dim=1)", "chain[1:], dim=1) * 0 + 7"), case="")
