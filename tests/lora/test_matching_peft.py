"""Adapters that PEFT wrote give PEFT's output, however they are batched, sharded, swapped and cached."""

import itertools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import Engine, embedded
from core.engine.worker.startup.build import build
from core.errors import CheckpointError, RequestError
from core.testing.models import (
    assert_matches,
    greedy,
    random_prompt,
    ranks,
    write_quantized,
)
from core.testing.models.microscaled import MICROSCALED
from core.text.frontend import Prompt
from tests.support.adapters import ATTENTION, KINDS, write_adapters
from tests.support.stacks import as_on_a_gpu

pytestmark = pytest.mark.usefixtures("quick_probes")
SMALL = {"device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 512, "chunked_prefill_size": 24}
SCORED = greedy(6, prompt_logprobs_from=0)


def mixed_batch(oracles, count):
    vocabulary = oracles[None].config.get_text_config().vocab_size
    prompts = [[token % vocabulary for token in random_prompt(5 + 7 * n)] for n in range(count)]
    return prompts, list(itertools.islice(itertools.cycle(oracles), count))


def assert_mixed_batch_matches(engine, oracles, count=8, params=SCORED):
    prompts, names = mixed_batch(oracles, count)
    outputs = engine.generate(prompts, params, lora_path=names)
    for prompt, name, output in zip(prompts, names, outputs, strict=True):
        assert_matches(oracles[name], prompt, output)
    return outputs


def assert_matches_on_ranks(folder, paths, oracles, **flags):
    plan = ranks.plan_for(folder, lora_paths=paths, chunked_prefill_size=24, **flags)
    ids, (prompts, names) = {each.name: each.id for each in plan.lora.adapters}, mixed_batch(oracles, len(oracles) + 1)
    given = [Prompt(tokens, adapter=ids.get(name, 0)) for tokens, name in zip(prompts, names, strict=True)]
    for prompt, name, output in zip(prompts, names, ranks.generate(plan, given, SCORED), strict=True):
        assert_matches(oracles[name], prompt, output)


def test_the_adapters_differ_enough_for_a_mix_up_to_show(tuned):
    logits = [each(torch.tensor([random_prompt(9)])).logits for each in tuned.oracles.values()]
    assert min((first - second).abs().max() for first, second in itertools.combinations(logits, 2)) > 0.05


@pytest.mark.parametrize("slots", [3, 1])
def test_one_batch_mixes_the_base_and_adapters_even_beyond_the_slots(tuned, slots):
    engine = Engine(tuned.folder, lora_paths=tuned.paths, max_loras_per_batch=slots, **SMALL)
    assert_mixed_batch_matches(engine, tuned.oracles)


def test_a_preempted_request_keeps_its_adapter(tuned):
    flags = SMALL | {"max_total_tokens": 96, "page_size": 4, "max_loras_per_batch": 2}
    outputs = assert_mixed_batch_matches(
        Engine(tuned.folder, lora_paths=tuned.paths, **flags), tuned.oracles, 6, greedy(30)
    )
    assert any(each.preemptions for each in outputs)


def test_a_prefix_is_hit_only_under_the_adapter_that_computed_it(tuned):
    engine, prompt = Engine(tuned.folder, lora_paths=tuned.paths, **SMALL), random_prompt(40)

    def cached(name, oracle):
        (output,) = engine.generate([prompt], greedy(3), lora_path=name)
        assert_matches(tuned.oracles[oracle], prompt, output)
        return output.cached_tokens

    assert [cached(name, name) for name in (None, "all", "qv", "all", None, "qv")] == [0, 0, 0, 32, 32, 32]
    engine.unload_lora_adapter("all")
    with pytest.raises(RequestError, match="'all' is not loaded"):
        cached("all", "all")
    engine.load_lora_adapter("all", tuned.paths["uneven"])
    assert [cached("all", "uneven") for _ in range(2)] == [0, 32]


def test_an_adapter_with_bad_numbers_is_refused_and_the_others_serve_on(tuned, tmp_path):
    engine = Engine(tuned.folder, lora_paths=tuned.paths, **SMALL)
    file = shutil.copytree(tuned.paths["all"], tmp_path / "bad") / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    tensors[max(tensors)][0, 0] = torch.nan
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match="not finite"):
        engine.load_lora_adapter("bad", file.parent)
    stream = engine.stream(random_prompt(3), greedy(), lora_path="qv")
    next(stream)
    with pytest.raises(RequestError, match="still generating"):
        engine.unload_lora_adapter("qv")
    assert_mixed_batch_matches(engine, tuned.oracles, 4)


def test_on_two_ranks(tuned):
    assert_matches_on_ranks(tuned.folder, tuned.paths, tuned.oracles, tp_size=2)


def test_on_an_fp8_base(tmp_path):
    base = write_quantized(folder := tmp_path / "base", "fp8-tensor")
    paths, oracles = write_adapters(tmp_path, base, {"a": {"r": 4, "target_modules": ATTENTION}, "qv": KINDS["qv"]})
    engine = Engine(folder, lora_paths=paths, **SMALL)
    assert "fp8_tensor" in {each.weight_format for each in engine.plan.bindings}
    assert_mixed_batch_matches(engine, oracles, 3)


@pytest.mark.slow
@pytest.mark.parametrize("export", ["compressed-mxfp4", "modelopt-mxfp8", "compressed-nvfp4", "compressed-mixed"])
def test_on_other_weight_formats_and_two_ranks(export, tmp_path):
    base = write_quantized(folder := tmp_path / "base", MICROSCALED[export])
    kinds = {"a": {"r": 4, "target_modules": ATTENTION}, "qv": KINDS["qv"]}
    assert_matches_on_ranks(folder, *write_adapters(tmp_path, base, kinds), tp_size=2)


@pytest.mark.parametrize("top_k", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_with_a_draft_model(pair, tmp_path, top_k):
    both = pair("eagle3")
    paths, oracles = write_adapters(tmp_path, both.target, {name: KINDS[name] for name in ("all", "qv")})
    engine = Engine(both.folder, lora_paths=paths, speculative_eagle_topk=top_k, **both.flags | SMALL)
    assert any(each.accepted_draft_tokens for each in assert_mixed_batch_matches(engine, oracles, 5, greedy(16)))


GATED_DELTA = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
MLA = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
FAMILIES = [
    ("qwen3.5", [*ATTENTION, *GATED_DELTA, "gate_proj"], {"tp_size": 2}),
    ("deepseek-v3", MLA, {"tp_size": 2}),
    ("qwen3.5", ATTENTION, {"pp_size": 2}),  # The first stage has no adapted layer.
]
MORE_FAMILIES = [
    ("qwen3-next", ["in_proj_qkvz", "in_proj_ba", "out_proj", *ATTENTION], {"tp_size": 2}),
    ("qwen3-next", ["in_proj_qkvz", "in_proj_ba"], {}),
    ("qwen3", "all-linear", {"tp_size": 4}),
    ("qwen2", "all-linear", {"tp_size": 2}),
    ("qwen2", "all-linear", {"pp_size": 2, "tp_size": 2}),
    ("qwen3-moe", ATTENTION, {"tp_size": 2, "attn_dp_size": 2}),
    ("deepseek-v3.2", MLA, {}),
    ("nemotron-h", ["in_proj", *ATTENTION, "up_proj"], {"tp_size": 2}),
    ("gemma3", "all-linear", {}),
    ("gemma3-with-tower", ATTENTION, {}),
    ("gemma3n", ATTENTION, {}),
    ("gemma4", ATTENTION, {"tp_size": 2}),
    ("gpt-oss", ATTENTION, {"tp_size": 2}),
    ("glm-4.5", ATTENTION, {}),
    ("minimax-m2", ATTENTION, {"tp_size": 2}),
    ("muse-glimmer", r".*language_model.*_proj", {}),
    ("qwen3-vl", [*ATTENTION, "qkv"], {}),
]


@pytest.mark.parametrize(
    ("family", "modules", "flags"),
    [*FAMILIES, *(pytest.param(*each, marks=pytest.mark.slow) for each in MORE_FAMILIES)],
)
def test_other_families(tiny, tmp_path, family, modules, flags):
    folder, model = tiny(family)
    kinds = {name: {"r": rank, "target_modules": modules} for name, rank in (("a", 4), ("b", 6))}
    assert_matches_on_ranks(folder, *write_adapters(tmp_path, model, kinds), **flags)


@pytest.mark.slow
def test_with_tritons_kernels_and_overlap(tuned, monkeypatch):
    monkeypatch.setattr(embedded, "build", lambda plan: build(as_on_a_gpu(plan)))
    engine = Engine(tuned.folder, lora_paths=tuned.paths, max_loras_per_batch=2, dtype="float32", max_total_tokens=256)
    assert_mixed_batch_matches(engine, tuned.oracles, 4, greedy(2))
