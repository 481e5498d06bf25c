"""Which CUDA graphs a plan has, and the memory that it keeps for them."""

import pytest

from core.api import ANY, UNQUANTIZED, Offer, QuantBackend
from tests.planning.support import DENSE, attention, attention_offer, plugin


@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_attention_that_cannot_be_captured_leaves_prefill_its_graphs(install, plan, model, phase):
    install(acme=plugin(attention(offers=[attention_offer(phase=phase, graph="none")])))
    report = plan(model(DENSE), "--gpu h100", "--speculative-algorithm NGRAM" if phase == "verify" else "")
    assert (report.json["graph_batch_sizes"], report.json["prefill_graphs"]) == ([], True)
    assert "cannot capture attention:acme; prefill keeps its graphs" in report.notes


def test_a_linear_kernel_that_cannot_be_captured_leaves_no_graphs(install, plan, model):
    offer = Offer(device=ANY, dtype=ANY, weight_format=UNQUANTIZED, rows=ANY, columns=ANY, graph="none")
    install(acme=plugin(QuantBackend(name="acme", priority=1000, offers=[offer], factory="nowhere:kernel")))
    report = plan(model(DENSE), "--gpu h100")
    assert (report.json["graph_batch_sizes"], report.json["prefill_graphs"]) == ([], False)
    assert "cannot capture quant:acme; prefill has none either" in report.notes


@pytest.mark.parametrize("flags", ["--disable-cuda-graph", "--dist-backend gloo"])
def test_without_graphs_their_reserve_goes_to_the_kv_cache(install, plan, model, flags):
    install()
    graphed, eager = (plan(model(DENSE), "--gpu rtx4090", each).json for each in ("", flags))
    activations = (2048 + 256) * (2 * (2 * 12288 + 4096) + 4 * 4096) * 2  # Of the largest prefill graph, in bfloat16.
    assert graphed["memory"]["reserve"] - eager["memory"]["reserve"] == activations
    assert eager["kv"]["tokens"] > graphed["kv"]["tokens"] and eager["context_length"] > graphed["context_length"]
