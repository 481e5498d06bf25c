"""Weight updates in one process. After each, the engine must match transformers on the new weights."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from core import CoreError, Engine, RequestError, embedded
from core.backends.torch.linear import PackedLinear
from core.checkpoint.updates.derived import DerivedTensors
from core.checkpoint.updates.nested import dense_tensors
from core.engine.worker.startup.build import build
from core.testing.models import (
    FAMILIES,
    QUANTIZED,
    greedy,
    read_tensors,
    write_checkpoint,
    write_quantized,
    write_tensors,
)
from core.testing.models.microscaled import MICROSCALED
from tests.support.stacks import as_on_a_gpu
from tests.support.training import PROMPT, assert_serves, trained

QUICK = ["qwen3-moe", "deepseek-v3", "gemma3", "qwen3.5"]
TRITON = "core.backends.triton.recurrent.factory:make_kernel"
UP = "model.layers.1.mlp.up_proj.weight"


def marked(cases, quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in cases]


def addresses(engine):
    units = engine._loop.rollouts._updates.store._units
    return [each.data_ptr() for unit in units for each in dense_tensors(unit.held)]


def logprobs(engine):
    (output,) = engine.generate([PROMPT], greedy(4))
    return [(each.token, each.value) for each in output.logprobs]


@pytest.fixture(scope="module")
def llama(tiny):
    folder, model = tiny("llama3.1")
    return Engine(folder, device="cpu", page_size=4), model


@pytest.fixture
def engine(llama):
    llama[0].update_weights(llama[1].state_dict(), "old")
    return llama[0]


@pytest.mark.parametrize("family", marked(FAMILIES, QUICK))
def test_every_family_takes_a_checkpoint_in_place(family, tiny, tmp_path):
    folder, model = tiny(family)
    engine, new = Engine(folder, device="cpu"), trained(model)
    assert_serves(engine, model)
    before = addresses(engine)
    new.save_pretrained(tmp_path)
    engine.update_weights_from_disk(tmp_path, "1")
    output = assert_serves(engine, new)
    assert (output.cached_tokens, output.weight_version, addresses(engine)) == (0, "1", before)
    engine.update_weights(model.state_dict())  # This has stacked experts, and a tied head under both its names.
    assert assert_serves(engine, model).weight_version == "1"


@pytest.mark.slow
def test_the_transformers_fallback_takes_an_update(tiny):
    folder, model = tiny("gemma3")
    engine, new = Engine(folder, device="cpu", model_impl="transformers"), trained(model)
    engine.update_weights(new.named_parameters())
    assert_serves(engine, new)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "mtp"])
def test_a_draft_keeps_its_weights_and_the_output_is_the_new_targets(name, pair):
    engine, new = pair(name).engine(), trained(pair(name).target)
    engine.update_weights(new.state_dict())
    assert_serves(engine, new, [1, 2, 3, 4, 5])


def test_dummy_weights_and_a_head_that_is_stored_although_tied_are_replaced(tmp_path):
    model = write_checkpoint(tmp_path, "llama3.1", tie_word_embeddings=True)
    tensors, new = read_tensors(tmp_path), trained(model)
    write_tensors(tmp_path, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    for flags in ({}, {"load_format": "dummy"}):
        engine = Engine(tmp_path, device="cpu", **flags)
        engine.update_weights(new.named_parameters())
        assert_serves(engine, new)


def test_weights_are_quantized_again_as_a_fresh_start_would(tiny, tmp_path):
    folder, model = tiny("qwen3-moe")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    write_tensors(tmp_path, (new := trained(model)).state_dict())
    engine, fresh = (Engine(each, device="cpu", quantization="fp8") for each in (folder, tmp_path))
    assert logprobs(engine) != (expected := logprobs(fresh))
    engine.update_weights(new.state_dict())
    assert logprobs(engine) == expected


@pytest.mark.parametrize("export", marked(QUANTIZED | MICROSCALED, ["compressed-nvfp4"]))
def test_a_quantized_checkpoint_replaces_dummy_weights(export, tmp_path):
    oracle = write_quantized(tmp_path, (QUANTIZED | MICROSCALED)[export])
    engine = Engine(tmp_path, device="cpu", load_format="dummy")
    engine.update_weights_from_disk(tmp_path)
    assert_serves(engine, oracle)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_probes")
@pytest.mark.parametrize("case", ["qwen3.5", "mxfp8"])
def test_weights_that_triton_kernels_repack_are_released_and_replaced(case, tmp_path, monkeypatch):
    def with_triton(plan):
        own = [replace(each, factory=TRITON) if each.kind == "recurrent" else each for each in plan.bindings]
        return build(replace(plan, bindings=tuple(own)) if plan.kv.state else as_on_a_gpu(plan))

    monkeypatch.setattr(embedded, "build", with_triton)
    write_quantized(tmp_path, MICROSCALED[case]) if case in MICROSCALED else write_checkpoint(tmp_path, case)
    dtype = "float16" if case in MICROSCALED else "float32"
    engine = Engine(tmp_path, dtype=dtype, enable_memory_saver=True, max_total_tokens=256, max_running_requests=2)
    (before,) = engine.generate([PROMPT[:3]], greedy(1))
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_disk(tmp_path)
    assert engine.generate([PROMPT[:3]], greedy(1)) == [before]


def test_some_tensors_can_be_replaced_alone_and_the_cache_kept_on_request(engine, llama):
    new, changed = trained(llama[1]), ("model.norm.weight", "lm_head.weight", "model.layers.1.mlp.down_proj.weight")
    new.load_state_dict({name: each for name, each in llama[1].state_dict().items() if name not in changed}, False)
    assert_serves(engine, llama[1])
    engine.update_weights({name: new.state_dict()[name] for name in changed}, flush_cache=False)
    assert assert_serves(engine, new).cached_tokens == 36


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.9.mlp.up_proj.weight": torch.ones(96, 64)}, "does not have: model.layers.9"),
        ({UP: torch.ones(64, 96)}, r"wrong shape for .*up_proj.weight \(\[64, 96\], not \[96, 64\]\)"),
        ({UP: torch.ones(96, 64, dtype=torch.int8)}, "wrong dtype for .*int8"),
        ({UP: torch.ones(96, 64, device="meta")}, "ordinary tensor"),
        ({f"module.{UP}": torch.ones(96, 64)}, "two names"),
        ({UP: None}, f"lacks {UP}"),
    ],
)
def test_a_refused_update_changes_nothing(engine, llama, change, message):
    tensors = {name: each for name, each in (trained(llama[1]).state_dict() | change).items() if each is not None}
    with pytest.raises(RequestError, match=message):
        engine.update_weights(tensors, "new")
    assert assert_serves(engine, llama[1]).weight_version == "old"


def test_a_checkpoint_must_be_whole(engine, tiny, tmp_path):
    shutil.copytree(tiny("llama3.1")[0], tmp_path, dirs_exist_ok=True)
    write_tensors(tmp_path, {name: each for name, each in read_tensors(tmp_path).items() if "model.norm" not in name})
    with pytest.raises(RequestError, match=r"lack model\.norm\.weight"):
        engine.update_weights_from_disk(tmp_path)


def test_after_a_broken_update_only_a_whole_one_brings_the_engine_back(engine, llama, monkeypatch):
    tensors = (new := trained(llama[1])).state_dict()
    with monkeypatch.context() as patch, pytest.raises(CoreError, match=r"broke off.*no memory"):
        patch.setattr(PackedLinear, "prepare", lambda *_: (_ for _ in ()).throw(RuntimeError("no memory")))
        engine.update_weights(tensors, "new")
    engine.update_weights({name: each for name, each in tensors.items() if ".layers." in name})
    with pytest.raises(RequestError, match="broke off"):
        engine.generate([PROMPT])
    engine.update_weights(tensors)
    assert assert_serves(engine, new).weight_version == "old"


def test_a_backend_that_has_not_declared_updates_is_refused_by_name(tiny, monkeypatch):
    def undeclared(plan):
        own = (replace(each, updatable=each.kind != "moe", plugin="acme") for each in plan.bindings)
        return build(replace(plan, bindings=tuple(own)))

    monkeypatch.setattr(embedded, "build", undeclared)
    folder, model = tiny("qwen3-moe")
    engine = Engine(folder, device="cpu", enable_memory_saver=True)
    for call in (lambda: engine.update_weights(trained(model).state_dict()), engine.release_memory_occupation):
        with pytest.raises(RequestError, match=r"moe:torch \(from acme\)"):
            call()
    assert_serves(engine, model)


@pytest.mark.slow
def test_a_value_that_the_family_has_made_a_constant_cannot_change(tiny):
    folder, model = tiny("gemma4")
    engine, tensors = Engine(folder, device="cpu"), trained(model).state_dict()
    next(each for name, each in tensors.items() if name.endswith("layer_scalar")).add_(1)
    with pytest.raises(RequestError, match="layer_scalar differs"):
        engine.update_weights(tensors)
    assert_serves(engine, model)


def test_derived_tensors_follow_views_and_chains_but_not_writes_in_place():
    weight, other, derived = torch.arange(6.0), torch.ones(2), DerivedTensors()
    derived.watch("weight", weight)
    with derived:
        result, scratch = torch.cat([weight.view(2, 3).T[0] + 1, other]).half(), weight.new_zeros(2).fill_(5)
    weight.mul_(2)
    derived.recompute()
    assert (result.tolist(), scratch.tolist(), derived.unrepeatable) == ([1, 7, 1, 1], [5, 5], None)
    with derived:
        other += weight[:2]
    assert "in place with weight" in derived.unrepeatable
