"""Tests piecewise prefill graphs. Without a GPU, a fake CUDA graph replays only the operations that it recorded."""

from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch

from core import Engine
from core.engine.runner import piecewise
from core.kernel_checks.graphs import Recording
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing import drafts
from core.testing.drafts import CHAIN
from core.testing.models import assert_matches, greedy, random_prompt, write_checkpoint
from core_deepseek_v4.tiny import TINY as DEEPSEEK_V4
from tests.planning.support import DENSE, write_model
from tests.support import sweep
from tests.support.hybrid import write_hybrid


class RecordedGraph(Recording):
    def capture_begin(self, pool):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)


@pytest.fixture
def replayed(monkeypatch):
    """Turn on small prefill graphs, and return a list that gets the token count of each step that they run."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(piecewise, "_on_a_side_stream", nullcontext)
        monkeypatch.setattr(piecewise, "_borrowed", lambda tensor: tensor)
    monkeypatch.setattr(Plan, "graph_token_counts", (8, 16))
    return count_replays(monkeypatch)


def count_replays(monkeypatch):
    counts, run = [], piecewise.PiecewiseGraphs.run
    monkeypatch.setattr(piecewise.PiecewiseGraphs, "run", lambda *args: counts.append(len(args[1])) or run(*args))
    return counts


SMALL_STEPS = {"chunked_prefill_size": 15, "max_total_tokens": 512, "max_running_requests": 4}
NO_EXPERTS = {"first_k_dense_replace": 9}  # The reference experts cannot be captured.


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3", {}), ("gemma3n", {}), ("deepseek-v3", NO_EXPERTS), ("deepseek-v3.2", NO_EXPERTS)]
)
def test_padded_mixed_and_oversized_steps_match_transformers(family, changes, replayed, tmp_path):
    model = write_checkpoint(tmp_path, family, **changes)
    engine = Engine(tmp_path, dtype="float32", chunked_prefill_size=15, max_total_tokens=512, max_running_requests=4)
    prompts = [random_prompt(length) for length in (3, 20, 42)]
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(9, prompt_logprobs_from=0)), strict=True):
        assert_matches(model, prompt, output)
    assert replayed == [15, 16, 7]


def test_padding_reaches_neither_a_recurrent_state_nor_a_snapshot(replayed, tmp_path):
    model = write_hybrid(tmp_path)
    engine = Engine(tmp_path, dtype="float32", **SMALL_STEPS)
    prompts = [random_prompt(3), random_prompt(70), random_prompt(70)[:66]]
    outputs = engine.generate(prompts, greedy(9))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)
    assert outputs[2].cached_tokens == 64 and set(replayed) - {8, 16}


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2", "gemma3_text"])
def test_a_model_from_the_transformers_fallback_replays_rightly(model_type, replayed, tmp_path):
    model = sweep.write_model(tmp_path, model_type)
    engine = Engine(tmp_path, model_impl="transformers", skip_tokenizer_init=True, dtype="float32", **SMALL_STEPS)
    prompts = [random_prompt(length) for length in (3, 20, 42)]
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(3)), strict=True):
        assert_matches(model, prompt, output)
    assert replayed


@pytest.mark.parametrize(("hidden", "longest"), [(1024, 8192 + 256), (4096, 2048)], ids=["light", "heavy"])
def test_only_light_layers_have_graphs_for_whole_chunks_and_none_pads_much(hidden, longest, tmp_path):
    folder = write_model(tmp_path, DENSE | {"hidden_size": hidden, "intermediate_size": 3 * hidden})
    settings = make_settings({"model_path": str(folder), "gpu": "h200"}, {})
    counts = run_planner(settings, discover(), to_serve=False).plan.graph_token_counts
    assert counts[-1] == longest and all(0 < after - size <= max(64, size // 8) for size, after in pairwise(counts))


@pytest.mark.parametrize("name", ["ngram", "eagle"])
def test_prefill_graphs_serve_a_speculating_engine_that_has_no_decode_graphs(name, replayed, pair):
    engine = pair(name).engine(**CHAIN, **SMALL_STEPS, device="auto", dtype="float32", disable_cuda_graph=True)
    assert not engine.plan.graph_batch_sizes
    assert_all_match(engine, pair(name).target)
    assert replayed


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flags"), [("ngram", {"speculative_algorithm": None}), ("eagle", CHAIN)])
def test_a_gpu_runs_prefill_graphs_around_attention_that_cannot_be_captured(name, flags, pair, monkeypatch):
    counts = count_replays(monkeypatch)
    engine = pair(name).engine(**flags, **SMALL_STEPS, device="cuda", dtype="float32", attention_backend="torch")
    assert engine.plan.graph_token_counts and not engine.plan.graph_batch_sizes
    assert_all_match(engine, pair(name).target)
    assert counts


def assert_all_match(engine, model):
    prompts = [drafts.prompt(length) for length in (3, 20, 42)]
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(9)), strict=True):
        assert_matches(model, prompt, output)


def test_a_layer_with_a_cache_in_both_groups_replays_as_it_runs_eagerly(replayed, tmp_path, monkeypatch):
    # The reference experts cannot be captured, and DeepSeek-V4 has no layer without experts.
    monkeypatch.setattr("core.layers.experts.RoutedExperts.__call__", lambda self, x, *routing: x / 2)
    write_checkpoint(tmp_path, DEEPSEEK_V4, num_hidden_layers=3)
    flags = SMALL_STEPS | {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "swa_full_tokens_ratio": 1}

    def logprobs():
        outputs = Engine(tmp_path, **flags).generate([random_prompt(3), random_prompt(42)], greedy(4))
        return [entry.value for output in outputs for entry in output.logprobs]

    graphed = logprobs()
    assert replayed
    monkeypatch.setattr(Plan, "graph_token_counts", ())
    assert graphed == pytest.approx(logprobs(), abs=1e-4)
