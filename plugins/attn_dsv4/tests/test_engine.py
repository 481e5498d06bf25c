"""A tiny DeepSeek-V4 on a whole engine, against transformers: where its two caches are short of room, and in Triton."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from core import Engine, embedded
from core.testing.drafts import CHAIN, VOCAB, prompt
from core.testing.models import assert_matches, greedy, write_checkpoint

TINY = pytest.importorskip("core_deepseek_v4.tiny").TINY
pytestmark = pytest.mark.usefixtures("quick_probes")

# The window is 8, and the groups are of 16 and 4. So the tails of the first layer outlast its window.
SIZES = {"vocab_size": VOCAB, "eos_token_id": 0, "num_hidden_layers": 2, "compress_ratios": [128, 4], "index_topk": 2}
FLAGS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_running_requests": 4, "page_size": 2}
NGRAM = CHAIN | {"speculative_algorithm": "NGRAM"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek-v4")
    return folder, write_checkpoint(folder, TINY, **SIZES)


def check(engine, oracle, prompts, max_tokens):
    outputs = engine.generate(prompts, greedy(max_tokens))
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, each, output)
    return outputs


@pytest.mark.parametrize("speculation", [{}, NGRAM], ids=["plain", "drafts"])
def test_tails_survive_while_requests_fight_over_swa_pages(saved, speculation, monkeypatch):
    build = embedded.build
    monkeypatch.setattr(embedded, "build", lambda plan: build(replace(plan, overlap=True)))
    limits = {"max_total_tokens": 400, "swa_full_tokens_ratio": 0.12, "chunked_prefill_size": 7, "context_length": 80}
    engine = Engine(saved[0], **FLAGS, **limits, **speculation)
    assert engine.plan.kv.sliding.window == 16
    outputs = check(engine, saved[1], [prompt(length) for length in (3, 5, 9, 33)], 24)
    assert any(each.preemptions for each in outputs)
    assert any(each.accepted_draft_tokens for each in outputs) == bool(speculation)


@pytest.mark.parametrize("flags", [{"swa_full_tokens_ratio": 1}, {"disable_hybrid_swa_memory": True}], ids=str)
def test_a_prefix_that_ends_inside_a_group_hits_even_in_the_step_that_computes_it(saved, flags):
    engine, shared = Engine(saved[0], **FLAGS, **flags, max_total_tokens=256), prompt(34)
    cuts = (14, 16, 18, 30)
    prompts = [shared, *([*shared[:cut], (shared[cut] + 1) % VOCAB, *prompt(2)] for cut in cuts)]
    assert [each.cached_tokens for each in check(engine, saved[1], prompts, 2)] == [0, *cuts]


def test_triton_kernels_prefill_and_verify_from_lengths_on_the_device(saved, monkeypatch):
    build, factory = embedded.build, "core_attn_dsv4.attention:TritonCompressed"

    def build_as_on_a_gpu(plan):
        bindings = tuple(
            replace(each, factory=factory, need=replace(each.need, device="sm90")) if each.phase else each
            for each in plan.bindings
        )
        speculation = replace(plan.speculation, host_planned=False)
        return build(replace(plan, bindings=bindings, speculation=speculation, overlap=True))

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    monkeypatch.setattr("core.engine.worker.startup.probe.attention_case", Mock())  # Too slow here.
    flags = FLAGS | NGRAM | {"device": "auto", "speculative_num_steps": 1, "speculative_num_draft_tokens": 2}
    engine = Engine(saved[0], **flags, max_total_tokens=64, chunked_prefill_size=9, disable_cuda_graph=True)
    check(engine, saved[1], [prompt(14)], 4)
