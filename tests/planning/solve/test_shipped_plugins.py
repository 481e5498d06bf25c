"""Plans with the plugins of this repository, found through their entry points."""

import re

import pytest

from tests.planning.support import DEEPSEEK, MOE, NVFP4

OLD_FLASHINFER = "--assume flashinfer-python==0.6.3"
PIN = "--moe-runner-backend flashinfer_trtllm"


@pytest.fixture(params=[DEEPSEEK, MOE], ids=["deepseek", "qwen3-moe"])
def nvfp4(request, model):
    return model(request.param, NVFP4)


def test_nvfp4_experts_on_b200_get_flashinfer_trtllm(plan, nvfp4):
    report = plan(nvfp4, "--gpu b200")
    assert report.backends("moe") == report.backends("moe", weight_format="nvfp4") == {"flashinfer_trtllm"}
    assert report.backends("quant", weight_format="nvfp4") == {"flashinfer_cutlass"}


def test_auto_avoids_the_flashinfer_whose_quantizer_overruns(plan, nvfp4):
    assert plan(nvfp4, "--gpu b200", OLD_FLASHINFER).backends("moe") == {"triton"}


def test_a_pin_on_that_flashinfer_is_refused_with_the_release_that_fixes_it(plan, nvfp4):
    report = plan(nvfp4, "--gpu b200", OLD_FLASHINFER, PIN)
    assert "flashinfer_trtllm" in report.refusal
    assert "known defect with flashinfer-python 0.6.3, fixed in 0.6.7" in report.refusal
    assert report.fixes == ["drop --moe-runner-backend", "install flashinfer-python==0.6.18.post1"]


def test_trtllm_mha_is_used_only_if_pinned_and_keeps_graphs_under_speculation(plan, model):
    folder, flags = model(MOE), "--gpu b200 --kv-cache-dtype fp8_e4m3 --speculative-algorithm NGRAM"
    assert "trtllm_mha" not in plan(folder, flags).backends("attention")
    report = plan(folder, flags, "--attention-backend trtllm_mha")
    assert report.backends("attention") == {"trtllm_mha"} and report.json["kv"]["page_size"] == 64
    assert not any("without CUDA graphs" in note for note in report.json["notes"])
    assert any(note.startswith("never run on sm100") and "trtllm_mha" in note for note in report.json["notes"])


def test_trtllm_mha_verifies_heads_of_512_only_with_the_release_that_fixes_them(plan, model):
    folder, flags = model(MOE | {"head_dim": 512}), "--gpu b200 --attention-backend trtllm_mha"
    old, new = (
        f"--assume flashinfer-python=={each} --assume flashinfer-cubin=={each}" for each in ("0.6.17", "0.6.18")
    )
    assert plan(folder, flags, old).backends("attention") == {"trtllm_mha"}
    assert "fixed in 0.6.18" in plan(folder, flags, old, "--speculative-algorithm NGRAM").refusal
    assert plan(folder, flags, new, "--speculative-algorithm NGRAM").backends("attention") == {"trtllm_mha"}


def test_core_plugins_marks_backends_that_never_ran_on_their_hardware(core):
    status, output, _ = core("plugins --gpu b200")
    sections = {section.split()[0]: section for section in output.split("\n\n")}
    assert status == 0
    for backend in (
        "moe:flashinfer_trtllm",
        "attention:trtllm_mha",
        "attention:trtllm_mla",
        "quant:flashinfer_cutlass",
    ):
        assert re.search(r"never run +on sm100, sm103", sections[backend])


def test_the_report_marks_backends_that_never_ran_on_the_planned_gpu(core, plan, model):
    folder = model(DEEPSEEK, NVFP4)
    (note,) = [note for note in plan(folder, "--gpu b200").json["notes"] if note.startswith("never run on sm100")]
    assert all(each in note for each in ("moe:flashinfer_trtllm", "attention:trtllm_mla", "quant:flashinfer_cutlass"))
    assert note in core("plan", folder, "--gpu b200")[1]


@pytest.mark.parametrize("gpu", ["a100", "h200", "rtxpro6000"])
def test_nvfp4_runs_on_other_gpus_without_the_sm100_kernels(plan, model, gpu):
    folder = model(DEEPSEEK, NVFP4)
    report = plan(folder, "--gpu", gpu)
    assert not (report.backends("moe") | report.backends("attention")) & {"flashinfer_trtllm", "trtllm_mla", "torch"}
    assert "(it takes sm100, sm103)" in plan(folder, "--gpu", gpu, PIN).refusal


def test_experts_that_the_exporter_left_out_are_negotiated_apart(plan, model):
    report = plan(model(DEEPSEEK, NVFP4 | {"exclude_modules": ["model.layers.5*"]}), "--gpu b200")
    layers = {each["weight_format"]: each["layers"] for each in report.json["bindings"] if each["kind"] == "moe"}
    assert layers == {"nvfp4": [3, 4], "unquantized": [5]}
