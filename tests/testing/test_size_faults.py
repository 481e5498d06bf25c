"""`core verify` finds faults that show only at realistic sizes."""

import shlex

import pytest

from core.testing import cases
from tests.testing.planted import LINEAR, NARROW, SMALL_HEADS, failed_checks, failures

UNQUANTIZED = *NARROW, "weight_format=ANY", 'weight_format="unquantized"'
ATTEND = "scaled_dot_product_attention(q, k, v, visible, scale=self.need.scale, enable_gqa=True)"
LARGE_DECODE = "batches=large,phase=decode"


def corrupted(statement):
    return f"        out = linear(x, matrix, bias)\n        {statement}\n        return out\n"


@pytest.mark.parametrize(
    ("statement", "blamed", "cause"),
    [
        ("out[:, 512:] = 0", "one token", "wrong only past the first 512 output features"),
        ("out = linear(x[:, :1024], matrix[:, :1024], bias)", "columns", "and the largest that passed is 328"),
        ("out[512:] = 0", "1,031 tokens", "token 512 has"),
        ("out *= 1 + (33 <= len(x) <= 64)", "batches", "wrong for 33, 48, 64 tokens, and right for the other counts"),
        ("out *= 1 + (len(x) > 1536)", "batches", "wrong for 2048 tokens"),
        ("out.clamp_(-99, 99)", "large activations", "only for large activations"),
    ],
)
def test_a_linear_kernel_and_the_command_that_repeats_its_failure(scaffold, statement, blamed, cause):
    failed, first = failures(name := scaffold("quant", *UNQUANTIZED, LINEAR, corrupted(statement)))
    assert blamed in failed and cause in first.message
    assert first.message.startswith(failures(name, case=shlex.split(first.command)[6])[1].message)


@pytest.mark.parametrize(
    ("routing", "logits"),
    [
        ("softmax", "router_logits.exp().log()"),
        ("softmax_renormalized", "router_logits.clamp(-30, 30)"),
        ("sigmoid_biased", "(router_logits.exp() / (1 + router_logits.exp())).logit()"),
    ],
)
def test_a_router_that_cannot_take_large_logits(scaffold, routing, logits):
    name = scaffold("moe", "self.need, router_logits,", f"self.need, {logits},")
    failed, first = failures(name, case=f"routing={routing},hidden=32,experts=4")
    assert failed_checks(failed) == {"large router logits"} and "only for large router logits" in first.message


def test_experts_that_are_wrong_in_one_range_of_token_counts(scaffold):
    name = scaffold("moe", "out.to(x.dtype)", "out.to(x.dtype) * (1 + (128 < len(x) <= 256))")
    assert "wrong for 129, 192, 256 tokens" in failures(name, case="batches=large,hidden=32,experts=4")[1].message


@pytest.mark.parametrize("exponentials", ["scores.exp()", "(scores - scores.amax(-1, True).clamp(min=0)).exp()"])
def test_attention_that_cannot_take_large_logits(scaffold, exponentials):
    naive = f"(lambda scores: (each := {exponentials} * visible) / each.sum(-1, True) @ v)(q @ k.mT * self.need.scale)"
    failed, first = failures(scaffold("attention", *SMALL_HEADS, ATTEND, naive), case="")
    assert failed_checks(failed) == {"large logits"} and "only for large logits" in first.message


@pytest.mark.parametrize(
    ("old", "new", "case", "cause"),
    [
        ("distances >= 0", "(distances >= 0) & (positions < 2048)", LARGE_DECODE, "only for long sequences"),
        ("pool[pages]", "pool[pages % (32768 // self.need.page_size)]", LARGE_DECODE, "slots past 32,767"),
        ("attended[0]", "(attended[0] * (1 + (32 < len(tables) < 65)))", LARGE_DECODE, "for 33, 48, 64 sequences"),
        ("attended[0]", "(attended[0] * (1 + (40 < stop - start < 65)))", "batches=large", "for 48, 64 tokens"),
    ],
)
def test_attention_that_is_wrong_only_in_large_batches(scaffold, old, new, case, cause):
    assert cause in failures(scaffold("attention", *SMALL_HEADS, old, new), case=case)[1].message


@pytest.mark.parametrize("name", ["attention:torch", "ngram", "moe:torch"])
def test_every_phase_of_every_offer_has_a_case_with_large_batches(name):
    found = cases(name)
    phases = [{(c.design.number, c.values.get("phase")) for c in found if c.has_large_batches >= n} for n in (0, 1)]
    assert phases[0] == phases[1]


def test_a_worker_sized_for_half_the_context(scaffold):
    """The planted code raises on the host, because a real out-of-bounds index would break the GPU for later tests."""
    sized = "        self._steps =", "        self._room = context.context_length // 2\n        self._steps ="
    kept = "        self._next[row].zero_()", "        torch.empty(self._room)[: len(tokens)].copy_(tokens)"
    _, first = failures(scaffold("speculative", *sized, *kept), case="batches=large")
    assert "a request that fills the context of 4,200 tokens" in first.message and "worker.py" in first.message
