"""Plugins that others write: broken ones, and one that brings a weight format."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import CoreError, Engine, SamplingParams
from core.api import (
    ANY,
    Between,
    Flag,
    KnownDefect,
    KVLayout,
    Library,
    MultipleOf,
    Offer,
    TensorSpec,
    WeightFormat,
    hookimpl,
)
from core.cli import main
from core.planning.inputs.plugins import shipped_plugins
from core.testing.models import edit_config
from tests.planning.support import DENSE, FP8, attention, attention_offer, plugin


def with_flag(name, default="a"):
    return plugin(attention(flags=[Flag(name=name, help="", choices=["a", "b"], default=default)]))


def with_offer(**traits):
    return plugin(attention(offers=[attention_offer(**traits)]))


def dequantize(tensors):
    return tensors["codes"].float() * tensors["step"]


INT8 = WeightFormat(
    name="acme_int8",
    match=lambda quantization, module: quantization.get("quant_method") == "acme" and ".mlp." in module,
    tensors=[TensorSpec("codes", "int8"), TensorSpec("step", "float32", block=(1, 0))],
    dequantize="tests.planning.inputs.test_plugins:dequantize",
)
BROKEN = {
    "ZeroDivisionError": SimpleNamespace(core_moe_runners=hookimpl(lambda: 1 / 0)),
    "unknown hook core_moe_runner (did you mean core_moe_runners?)": SimpleNamespace(
        core_moe_runner=hookimpl(lambda: [attention()])
    ),
    "no function marked with core.api.hookimpl": SimpleNamespace(),
    "its core_attention_backends is not marked": SimpleNamespace(core_attention_backends=lambda: [attention()]),
    "written for version 99 of core.api, and this core has version": SimpleNamespace(
        CORE_API_VERSION=99, **vars(plugin(attention()))
    ),
    "returned NoneType, not a list of MoEBackend": SimpleNamespace(core_moe_runners=hookimpl(lambda: None)),
    "returned AttentionBackend, not a list": SimpleNamespace(core_attention_backends=hookimpl(lambda: attention())),
    "offers of acme are not a list of Offer": plugin(attention(offers=attention_offer())),
    "requires 'torch', which is neither": plugin(attention(requires=["torch"])),
    "has_run_on of acme is 'cpu', not a set": plugin(attention(has_run_on="cpu")),
    "unknown 'int8'": plugin(attention(offers=[attention_offer(activation_quant="int8")])),
    "names its code as <class 'dict'>": plugin(replace(attention(), factory=dict)),
    "'my kernel' cannot be a name": plugin(attention("my kernel")),
    "AttentionBackend in its list, not MoEBackend": SimpleNamespace(core_moe_runners=hookimpl(lambda: [attention()])),
    "acme has no offers": plugin(attention(offers=[])),
    "leaves out dtype, phase": plugin(attention(offers=[Offer(device=ANY)])),
    "unknown trait windw (did you mean window?)": plugin(attention(offers=[attention_offer(windw=ANY)])),
    "unknown graph support 'yes'": plugin(attention(offers=[attention_offer(graph="yes")])),
    "priority of acme is 'high'": plugin(attention(priority="high")),
    "priority of an offer of acme is 'low'": plugin(attention(offers=[attention_offer(priority="low")])),
    "workspace_bytes of acme is 1000000000.0, not an integer": plugin(attention(workspace_bytes=1e9)),
    "aliases of acme is 'old', not a list": plugin(attention(aliases="old")),
    "page_size of acme has '64', not an integer": plugin(attention(offers=[attention_offer(page_size={16, "64"})])),
    "device of acme has 'cuda', not 'cpu' or an architecture": with_offer(device="cuda"),
    "dtype of acme has torch.bfloat16, not 'float32'": with_offer(dtype=torch.bfloat16),
    "kv_dtype of acme has 'bf16'": with_offer(kv_dtype={"bf16", "float16"}),
    "phase of acme has 'extend', not one of prefill, decode, verify": with_offer(phase={"extend", "decode"}),
    "head_dim of acme has range(64, 257), not an integer": with_offer(head_dim=range(64, 257)),
    "head_dim of acme cannot be MultipleOf(step=0": with_offer(head_dim=MultipleOf(0)),
    "window of acme cannot be Between(low=64, high=1)": with_offer(window=Between(64, 1)),
    "variants of wide is ['gqa'], not a set": plugin(
        KVLayout(name="wide", variants=["gqa"], bytes_per_token=len, factory="nowhere:cache")
    ),
    "codes of acme_int8 has the unknown dtype 'int9'": plugin(replace(INT8, tensors=[TensorSpec("codes", "int9")])),
    "InvalidSpecifier": plugin(attention(requires=[Library("acme-lib", "1.0")])),
    "name 'triton' is taken by core-serve": plugin(attention(), attention("triton")),
    "--page-size of acme is one of core's own": with_flag("page_size"),
    "--tp of acme is one of core's own": with_flag("tp"),
    "default of --acme-tiles is none of its choices": with_flag("acme_tiles", default="c"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_plugin_is_reported_and_skipped_whole(install, core, plan, model, cause):
    install(broken=BROKEN[cause], sound=plugin(attention("sound", priority=999)))
    report = plan(model(DENSE), "--gpu h100")
    assert report.backends("attention") == {"sound"}
    assert report.json["notes"][0].startswith("plugin broken was skipped") and cause in report.json["notes"][0]
    assert report.json["notes"][0] in core("plugins --gpu h100")[1]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import acme_kernels", "ModuleNotFoundError: No module named 'acme_kernels'"),
        ("raise SystemExit('no driver')", "SystemExit: no driver"),
    ],
)
def test_an_installed_plugin_that_fails_to_import_is_reported(plan, model, tmp_path, monkeypatch, source, cause):
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[core.plugins]\nacme = acme_unimportable\n")
    (tmp_path / "acme_unimportable.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    report = plan(model(DENSE), "--gpu h100")
    assert report.status == 0 and f"plugin acme was skipped: {cause}" in report.notes


def test_what_a_plugin_prints_stays_out_of_the_json(install, plan, model):
    install(acme=SimpleNamespace(core_attention_backends=hookimpl(lambda: print("Acme 1.0") or [attention()])))
    assert plan(model(DENSE), "--gpu h100").backends("attention") == {"acme"}


def test_a_format_that_trips_over_anothers_config_does_not_stop_it(install, plan, model):
    install(acme=plugin(replace(INT8, match=lambda quantization, module: quantization["bits"] == 8)))
    assert plan(model(DENSE | FP8), "--gpu a100").backends("quant", weight_format="fp8_block") == {"triton"}
    refusal = plan(model(DENSE | {"quantization_config": {"quant_method": "acme"}}), "--gpu h100").refusal
    assert "malformed for acme_int8: KeyError('bits')" in refusal


def test_a_weight_format_needs_only_a_dequantizer_to_be_planned_and_served(install, plan, tiny, tmp_path, monkeypatch):
    packed, plain = (shutil.copytree(tiny("qwen3")[0], tmp_path / name) for name in ("packed", "plain"))
    for path in packed.glob("*.safetensors"):
        stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
        meant = dict(stored)
        for name in [name for name in stored if ".mlp." in name]:
            step = stored[name].abs().amax(1, keepdim=True) / 7
            codes = (stored.pop(name) / step).round().to(torch.int8)
            stored |= {name.replace("weight", "codes"): codes, name.replace("weight", "step"): step}
            meant[name] = codes * step
        save_file(stored, path)
        save_file(meant, plain / path.name)
    edit_config(packed, quantization_config={"quant_method": "acme"})

    install()
    assert 'no installed weight format reads the checkpoint\'s quantization (quant_method "acme")' in (
        plan(packed, "--device cpu").refusal
    )
    install(acme=plugin(INT8))
    assert plan(packed, "--gpu h100 --quantization acme_int8").backends("quant", weight_format="acme_int8") == {"torch"}

    def greedy(folder):
        engine = Engine(folder, device="cpu", skip_tokenizer_init=True, max_total_tokens=64)
        return engine.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))[0].token_ids

    monkeypatch.setattr("core.embedded.discover", main.discover)
    assert greedy(packed) == greedy(plain) != greedy(tiny("qwen3")[0])


def test_an_offer_can_be_untried_where_its_backend_has_run(install, core, plan, model):
    offers = [attention_offer(phase="prefill"), attention_offer(phase="decode", has_run_on=set())]
    install(acme=plugin(attention(offers=offers, has_run_on={"sm90"})))
    assert "vouches for them: attention:acme for decode" in plan(model(DENSE), "--gpu h100").notes
    assert "this offer has never run on sm90" in " ".join(core("plugins acme")[1].split())


def test_plugins_says_which_offers_are_usable_here_and_what_the_others_lack(install, core):
    offers = [attention_offer(), attention_offer(requires=[Library("acme-lib")]), attention_offer(device="sm100")]
    defect = KnownDefect(library=Library("torch", ">=2"), summary="it hangs", link="https://example.com/7")
    install(acme=plugin(attention(offers=offers, defects=[defect])))
    output = " ".join(core("plugins attention:acme --gpu h100")[1].split())
    assert (
        "here usable, by offer 1; offer 2 needs acme-lib (it is not installed); torch 2.11.0 has the defect" in output
    )
    assert "triton" not in output


def test_the_flag_of_a_skipped_plugin_is_refused_with_the_cause(install, plan, model):
    install(broken=with_flag("acme_tiles", default="c"))
    report = plan(model(DENSE), "--gpu h100 --acme-tiles b")
    assert "--acme-tiles belongs to a plugin that did not load: plugin broken was skipped" in report.refusal
    assert report.fixes == ["drop --acme-tiles"]


def test_a_shipped_plugin_that_was_skipped_is_not_called_absent(install, plan, model):
    install(**{"core-attn-nsa": BROKEN["ZeroDivisionError"]})
    refusal = plan(model(DENSE), "--gpu h100 --nsa-decode-backend triton").refusal
    assert "ZeroDivisionError" in refusal and "pip install" not in refusal


def test_an_unknown_flag_may_be_that_of_a_plugin_that_declared_nothing(install, core, model, monkeypatch):
    install(broken=BROKEN["ZeroDivisionError"])
    hint = "unless it is a skipped plugin's (plugin broken was skipped: ZeroDivisionError"
    status, _, errors = core("plan", model(DENSE), "--acme-tiles b")
    assert status == 2 and hint in errors
    monkeypatch.setattr("core.embedded.discover", main.discover)
    with pytest.raises(CoreError, match=re.escape(hint)):
        Engine(model(DENSE), acme_tiles="b")


W4A16 = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32}}}


@pytest.mark.parametrize(
    ("quantization", "is_named"),
    [
        ({"quant_method": "awq", "bits": 4}, True),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": W4A16}, True),
        ({"quant_method": "bitsandbytes"}, False),
    ],
)
def test_a_four_bit_checkpoint_names_its_absent_plugin(install, plan, model, quantization, is_named):
    install()
    refusal = plan(model(DENSE | {"quantization_config": quantization}), "--gpu h100").refusal
    assert ("install core-quant-int4 with" in refusal) == is_named


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20core", "dir_info": {}}, "/my core/plugins/attn_fa3[cuda]"),
        (
            {"url": "https://example.com/core.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "core-attn-fa3[cuda] @ git+https://example.com/core.git@abc#subdirectory=plugins/attn_fa3",
        ),
        (
            {"url": "file:///core", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "core-attn-fa3[cuda] @ git+file://localhost/core@abc#subdirectory=plugins/attn_fa3",
        ),
    ],
)
def test_an_absent_plugin_is_installed_from_where_core_came_from(monkeypatch, origin, source):
    installed = SimpleNamespace(read_text={"direct_url.json": json.dumps(origin)}.get)
    monkeypatch.setattr(shipped_plugins.metadata, "distribution", lambda name: installed)
    command = shipped_plugins.install_hint_for_backend("attention:fa3").splitlines()[-1]
    assert shlex.split(command) == ["pip", "install", source]
