"""`core new-plugin family` and `format`, and the faults in a family that `core verify` must find."""

import json
import re
import runpy
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from core.api.models.decoder import SparseMLP
from core.layers.builder import Builder
from core.models.gemma4.encoder import VisionEncoder
from core.models.gemma4.processor import Resizer
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.verification import Selection, run_selection
from core.testing.models import (
    assert_matches,
    generate,
    greedy,
    plan_for,
    random_prompt,
    read_tensors,
    write_checkpoint,
)

ATTENDED = "attended = self.all_reduce(self.output(self.attend(self.qkv(x), batch)))"
EMBEDDED = "return self.embedding(tokens), None"
ALL_REDUCE = "on two CPU ranks", "layer inputs for EAGLE3"


def failed(name, offer):
    (report,) = run_selection(Machine.find(cpu=True), Selection([name], offer))
    return {claim.name for each in report.offers for claim in each.claims if claim.status == "failed"}, str(report)


def test_a_new_family_passes_every_check_and_plans_for_a_gpu(scaffold, core, plan, tmp_path):
    name = scaffold("family")
    status, output, _ = core("verify --device cpu", f"core-{name}")
    assert status == 0 and f"family:{name}: 14 cases passed" in output and "not run" not in output

    sizes = {"hidden_size": 5120, "intermediate_size": 27392, "num_hidden_layers": 8, "vocab_size": 102400}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    config = sizes | heads | {"architectures": ["Exaone4ForCausalLM"], "sliding_window_pattern": "LLLG"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert plan(tmp_path, "--gpu h100 --tp 2 --quantization fp8 --speculative-algorithm NGRAM").backends("attention")


@pytest.mark.parametrize(
    ("old", "new", "checks", "cause"),
    [
        ("sliding if window else full", "sliding", ["alone"], "core verify family:"),
        ('post_feedforward_layernorm", sites', 'pre_feedforward_layernorm", sites', ["alone"], "pre_feedforward"),
        ('linear(f"{attention}.output")', 'linear(f"{attention}.out")', ["alone"], "model.py"),
        (ATTENDED, ATTENDED.replace("self.all_reduce", ""), ALL_REDUCE, ""),
        ("x = x + self.attention_norm", "x += self.attention_norm", ["layer inputs for EAGLE3"], ""),
    ],
    ids=["RoPE in every layer", "a misnamed tensor", "a misnamed site", "no all-reduce", "a capture is overwritten"],
)
def test_a_planted_fault_fails_only_the_checks_that_can_show_it(scaffold, old, new, checks, cause):
    names, text = failed(scaffold("family", old, new), offer=2)
    assert names == set(checks) and cause in text


def test_a_model_that_takes_each_step_for_one_whole_prompt_is_right_only_alone(scaffold):
    from_zero = """if len(tokens) > 1:
            batch.positions.copy_(__import__("torch").arange(len(tokens)).clamp(max=255))
        """
    names, _ = failed(scaffold("family", EMBEDDED, from_zero + EMBEDDED), offer=1)
    assert "alone" not in names and names >= {"batched", "chunked", "after a prefix hit", "with n-gram drafts"}


def test_experts_that_are_not_given_the_padded_token_count_fail_only_with_dp_attention(monkeypatch):
    call = SparseMLP.__call__
    monkeypatch.setattr(SparseMLP, "__call__", lambda self, x, _: call(self, x, 0))
    assert failed("family:minimax_m2", offer=1)[0] == {"with DP attention"}


def test_a_family_that_declares_stages_but_builds_every_layer_fails_only_in_stages(monkeypatch):
    build = Builder.__init__

    def ignoring_the_stage(self, model, *arguments):
        build(self, model, *arguments)
        self.layers = range(model.num_layers)

    monkeypatch.setattr(Builder, "__init__", ignoring_the_stage)
    assert failed("family:llama", offer=1)[0] == {"in two pipeline stages"}


def test_a_family_does_not_pass_on_another_familys_models(scaffold, core):
    status, output, _ = core("verify", scaffold("family", '"model_type": "exaone4"', '"model_type": "llama"'))
    assert status == 1 and "nothing ran" in output
    assert "it is a LlamaForCausalLM, which" in output and "no tiny config is a Exaone4ForCausalLM" in output


@pytest.mark.parametrize("config", ["llama", {"model_type": "exaone4"}], ids=["built-in family", "new family"])
def test_a_new_format_passes_its_test_and_serves_what_it_exports(scaffold, tmp_path, config):
    scaffold("family")
    name, exported = scaffold("format"), tmp_path / "exported"
    runpy.run_path(tmp_path / name / "tests/test_claims.py")["test_it_does_all_that_it_declares"]()
    oracle = write_checkpoint(tmp_path / "plain", config, intermediate_size=128)
    import_module(f"core_{name.replace('-', '_')}.export").export(str(tmp_path / "plain"), exported)
    stored = read_tensors(exported)
    for key, weight in oracle.state_dict().items():
        if f"{key}_scale" in stored:
            restored = (stored[key].view(len(weight), -1, 32) * stored[f"{key}_scale"][..., None]).flatten(1)
            torch.testing.assert_close(restored, weight, atol=weight.abs().max().item() / 250, rtol=0)
            weight.copy_(restored)
    plan = plan_for(exported, tp_size=2)
    assert name in {each.need.weight_format for each in plan.bindings if each.kind == "quant"}
    assert_matches(oracle, random_prompt(21), *generate(plan, [random_prompt(21)], greedy()))


def _mirrored(resize):
    return lambda self, image: resize(self, image.transpose(0))


def _one_token_short(largest):
    return lambda self, tokens: replace(largest(self, tokens - 1), tokens=tokens)


@pytest.mark.parametrize(
    ("owner", "method", "fault", "checks"),
    [
        (Resizer, "__call__", _mirrored, ["alone", "batched and chunked", "after a prefix hit", "on two CPU ranks"]),
        pytest.param(VisionEncoder, "largest_input", _one_token_short, ["of the largest size"], marks=pytest.mark.slow),
    ],
    ids=["a mirrored image", "a miscounted largest input"],
)
def test_a_fault_in_a_tower_fails_only_the_towers_checks(monkeypatch, owner, method, fault, checks):
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    assert failed("family:gemma4", offer=3)[0] == {f"image {name}" for name in checks}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "offer"), [("gemma", 4), ("gemma4", 2), ("qwen3_vl", 1), ("qwen3_5", 2)])
def test_the_built_in_towers_pass(family, offer):
    names, text = failed(f"family:{family}", offer)
    assert not names and re.search("passed +(image|audio) alone", text), text
