"""Weight loading: quantized checkpoints, quantizing at load, FP8 KV caches, and peak memory."""

import weakref
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from core import Engine
from core.api import dtype_bytes
from core.checkpoint import assembly
from core.checkpoint.loader import copy_in_stages
from core.engine.worker.startup import build as building
from core.testing.kernels import DEVICE
from core.testing.models import (
    QUANTIZED,
    assert_matches,
    greedy,
    logprob_gaps,
    random_prompt,
    write_checkpoint,
    write_quantized,
)
from tests.support.quantized import write_bfloat16

PROMPTS = [random_prompt(length) for length in (3, 21, 40)]


def on_cpu(folder, **flags):
    return Engine(folder, device="cpu", max_total_tokens=256, skip_tokenizer_init=True, **flags)


@pytest.mark.parametrize("family", ["qwen3", "granite-moe"])
def test_fp8_made_at_load_equals_rounding_each_row(family, tmp_path):
    # With these sizes, the quantized strips straddle the parts of a fused matrix, and the last strip is short.
    oracle = write_bfloat16(tmp_path, family, intermediate_size=100)
    engine = on_cpu(tmp_path, quantization="fp8")
    assert {binding.weight_format for binding in engine.plan.bindings if binding.layers} == {None, "fp8_channel"}
    for prompt, output in zip(PROMPTS, engine.generate(PROMPTS, greedy()), strict=True):
        assert_matches(oracle, prompt, output)


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v2-lite"])
def test_an_fp8_cache_is_a_quarter_of_the_size_and_equals_rounding_what_transformers_caches(family, tiny, monkeypatch):
    """Core and transformers both cache keys and values, or for MLA the normed latent and the rotated key."""
    folder, model = tiny(family)
    engine = on_cpu(folder, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=8)
    assert engine.plan.kv.bytes_per_token * 4 == on_cpu(folder).plan.kv.bytes_per_token
    prompt = random_prompt(13, seed=19)
    (output,) = engine.generate([prompt], greedy(prompt_logprobs_from=0))
    assert max(logprob_gaps(model, [prompt], [output])) > 1e-2

    def rounded(states):
        below, above = ((states + error).to(torch.float8_e4m3fn).float() for error in (-5e-6, 5e-6))
        assert (above - below).max() < 4e-3, "float32's own error could tip a large value either way; change the prompt"
        return states.to(torch.float8_e4m3fn).float()

    monkeypatch.setattr(
        DynamicCache, "update", lambda _, first, second, *args, **kwargs: (rounded(first), rounded(second))
    )
    assert_matches(model, prompt, output)


class LiveBytes(TorchDispatchMode):
    """Tracks the memory of every tensor created in this context, except views of the weight files."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                owner = tensor if tensor.is_mkldnn else tensor.untyped_storage()
                if id(owner) not in self.sizes and (tensor.is_mkldnn or owner.resizable()):
                    self.sizes[id(owner)] = tensor.nbytes if tensor.is_mkldnn else owner.nbytes()
                    weakref.finalize(owner, self.sizes.pop, id(owner))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.fixture
def assert_loads_within_a_layer(monkeypatch):
    tracker, resolve_name = LiveBytes(), building.resolve_name
    monkeypatch.setattr(building, "resolve_name", lambda name: lambda *args: _within(tracker, resolve_name(name), args))

    def check(folder, dtype="bfloat16", **flags):
        engine = on_cpu(folder, dtype=dtype, context_length=16, **flags)
        kept, model = sum(tracker.sizes.values()), engine.plan.model
        cosines_and_sines = 16 * (model.attentions[0].rope_dim or model.attentions[0].head_dim) * 4
        assert kept == engine.plan.memory.weights + cosines_and_sines
        table = model.vocab_size * model.hidden_size * dtype_bytes(dtype)
        tables = 1 if model.config.get("tie_word_embeddings") else 2
        assert tracker.peak - kept <= (kept - tables * table) / model.config["num_hidden_layers"]

    return check


def _within(tracker, function, args):
    with tracker:
        return function(*args)


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_checkpoint_stays_quantized_and_loads_within_a_layer(case, tmp_path, assert_loads_within_a_layer):
    write_quantized(tmp_path, case)
    assert_loads_within_a_layer(tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "granite-moe", "deepseek-v3"])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_making_fp8_peaks_within_a_layer(family, load_format, tiny, assert_loads_within_a_layer):
    assert_loads_within_a_layer(tiny(family)[0], quantization="fp8", load_format=load_format)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_repacking_float32_peaks_within_a_layer(family, tmp_path, assert_loads_within_a_layer):
    write_checkpoint(tmp_path, family, vocab_size=4096)  # As in published models, the head outweighs a layer.
    assert_loads_within_a_layer(tmp_path, dtype="float32")


@pytest.mark.parametrize("case", ["deepseek-fp8-block", "deepseek-nvfp4-with-bf16-layers"])
def test_dummy_weights_in_a_quantized_format_generate(case, tmp_path):
    write_quantized(tmp_path, case)
    (tmp_path / "model.safetensors").unlink()
    (output,) = on_cpu(tmp_path, load_format="dummy", chunked_prefill_size=16).generate(PROMPTS[:1], greedy())
    assert [entry.value < 0 for entry in output.logprobs] == [True] * 8


@pytest.mark.parametrize("family", ["granite-moe", "deepseek-v3"])
def test_experts_that_are_read_on_threads_match_transformers(family, tiny, monkeypatch):
    monkeypatch.setattr(assembly, "_THREADED_FROM_BYTES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    folder, model = tiny(family)
    assert_matches(model, PROMPTS[2], on_cpu(folder).generate(PROMPTS[2:], greedy())[0])


@pytest.mark.parametrize("stage_bytes", [1, 100, 10**6])
@pytest.mark.parametrize("index", [(), (slice(3, 10), slice(2, 7)), (4,)])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_copy_in_stages_is_the_whole_slice(stored, index, stage_bytes):
    source = torch.randn(11, 9).to(stored)[index]
    destination = torch.full(source.shape, torch.nan, device=DEVICE)
    copy_in_stages(source, destination, stage_bytes)
    assert torch.equal(destination.cpu(), source.float())


def test_a_copy_in_stages_pins_and_waits_on_its_destinations_gpu_and_not_the_threads(monkeypatch):
    gpu, current, used, empty = torch.device("cuda", 3), [torch.device("cuda", 0)], [], torch.empty

    @contextmanager
    def on_device(device):
        current.append(device)
        yield
        current.pop()

    destination = MagicMock(device=gpu, is_cuda=True, split=lambda rows: [MagicMock()])
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: used.append(device or current[-1]))
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, pin_memory: used.append(current[-1]) or empty(shape))
    copy_in_stages(torch.ones(4, 4), destination)
    assert used == [gpu, gpu]
