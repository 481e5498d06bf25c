"""What `make` installs on each GPU, what plans assume there, and what they make of other library versions."""

import os
import re
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from core.api import GPUS, Library
from core.planning.inputs.machine.hardware import recommended_versions
from core.planning.inputs.plugins.registry import discover
from tests.planning.support import DEEPSEEK, DENSE, FP8, MOE, NVFP4, attention, plugin

ROOT = Path(__file__).parents[3]
TRTLLM = "--gpu b200 --moe-runner-backend flashinfer_trtllm"
UNGROUPED = DEEPSEEK | {"n_group": 1, "topk_group": 1}


def flashinfer(version):
    return f"--assume flashinfer-python=={version} --assume flashinfer-cubin=={version}"


def make_commands(folder, nvidia_smi_output, target):
    """Return the commands that `make` would run on a host whose `nvidia-smi` prints the given text."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    (folder / "output").write_text(nvidia_smi_output)
    (folder / "nvidia-smi").write_text('#!/bin/sh\ncat "$(dirname "$0")/output"\n')
    (folder / "nvidia-smi").chmod(0o755)
    environment = {"PATH": os.pathsep.join([str(folder), *os.get_exec_path()])}
    return subprocess.check_output(["make", "--dry-run", "--always-make", target], cwd=ROOT, env=environment, text=True)


@pytest.mark.parametrize("architecture", sorted(GPUS))
def test_make_serve_installs_the_versions_that_profiles_assume(tmp_path, architecture):
    commands = make_commands(tmp_path, f"{architecture[2:-1]}.{architecture[-1]}\n" * 2, "serve")
    (constraints,) = set(re.findall(r"-c (\S+)", commands))
    pins = re.findall(r"^(\S+)==(\S+)$", (ROOT / constraints).read_text(), re.MULTILINE)
    assert dict(pins) == recommended_versions(architecture)
    assert "moe_flashinfer_trtllm[cuda]" in commands


@pytest.mark.parametrize("output", ["", "No devices were found\n", "Driver/library version mismatch\nversion: 580.1\n"])
def test_make_serve_installs_for_a_cpu_where_no_gpu_answers(tmp_path, output):
    commands = make_commands(tmp_path, output, "serve")
    assert "constraints/cpu.txt" in commands and "[cuda]" not in commands


def test_installing_the_media_extra_keeps_the_pinned_torch(tmp_path):
    """timm needs torchvision, whose newest release would bring a torch of its own."""
    texts = [make_commands(tmp_path, "9.0\n", "media"), *(each.read_text() for each in ROOT.glob("docs/**/*.md"))]
    installs = [line for text in texts for line in re.findall(r"pip install .*\[media\]", text)]
    assert installs and all("-c constraints/" in each for each in installs)


@pytest.mark.parametrize("architecture", sorted(GPUS))
def test_the_recommended_versions_suit_every_shipped_backend_and_have_no_defect(architecture):
    versions = recommended_versions(architecture)
    for backend in (each.backend for each in discover().backends):
        for offer in (each for each in backend.offers if architecture in each.devices):
            for library in (each for each in (*backend.requires, *offer.requires) if isinstance(each, Library)):
                assert versions[library.name] in SpecifierSet(library.versions), backend.name
                assert versions[library.name] == versions[library.same_version_as or library.name]
            for defect in backend.defects:
                assert versions[defect.library.name] not in SpecifierSet(defect.library.versions), defect.summary


@pytest.mark.parametrize("architecture", ["sm90", "sm100"])
def test_the_cuda_extras_bring_the_recommended_versions(architecture):
    projects = [tomllib.loads(each.read_text())["project"] for each in ROOT.glob("plugins/*/pyproject.toml")]
    optional = [each.get("optional-dependencies", {}) for each in projects]
    extras = [Requirement(each) for by_extra in optional for each in by_extra.get("cuda", ())]
    versions = recommended_versions(architecture)
    assert {each.name for each in extras} == versions.keys() - {"torch", "triton", "nvidia-cublas"}
    assert all(versions[each.name] in each.specifier for each in extras)


@pytest.mark.parametrize(
    ("config", "exported", "version", "threads"),
    [
        (MOE, NVFP4, "0.6.12", {"issues/3279", "pull/4237"}),
        (MOE, NVFP4, "0.6.15.post1", {"pull/4237"}),
        (MOE, None, "0.6.17", {"issues/3427"}),
        (DEEPSEEK, NVFP4, "0.6.16", {"pull/3946"}),
        (UNGROUPED, NVFP4, "0.6.17", {"pull/3875"}),
    ],
)
def test_a_defect_refuses_a_pin_and_turns_auto_away(plan, model, config, exported, version, threads):
    folder = model(config, exported)
    report = plan(folder, TRTLLM, flashinfer(version))
    assert set(re.findall(r"flashinfer/(\w+/\d+)", report.refusal)) == threads
    assert "install flashinfer-python==0.6.18.post1, flashinfer-cubin==0.6.18.post1" in report.fixes
    assert plan(folder, "--gpu b200", flashinfer(version)).backends("moe") == {"triton"}


@pytest.mark.parametrize(("config", "exported", "version"), [(MOE, NVFP4, "0.6.16"), (UNGROUPED, None, "0.7.8")])
def test_a_release_without_a_defect_for_the_layer_is_accepted(plan, model, config, exported, version):
    assert plan(model(config, exported), TRTLLM, flashinfer(version)).backends("moe") == {"flashinfer_trtllm"}


def test_cubins_of_another_release_are_refused_with_the_index_that_has_the_right_ones(core, plan, model):
    arguments = model(MOE), TRTLLM, "--assume flashinfer-python==0.7.8"
    assert "needs flashinfer-cubin==0.7.8 to match flashinfer-python (found 0.6.18.post1)" in plan(*arguments).refusal
    assert (
        "pip install --extra-index-url=https://flashinfer.ai/whl flashinfer-cubin==0.7.8" in core("plan", *arguments)[1]
    )


def test_the_newest_sglang_kernel_runs_experts_but_no_block_fp8_linear(plan, model):
    newest = model(MOE | FP8), "--gpu b200 --assume sglang-kernel==0.4.10 --assume torch==2.14.1"
    report = plan(*newest, "--moe-runner-backend cutlass")
    assert (report.backends("moe"), report.backends("quant")) == ({"cutlass"}, {"triton"})
    assert "install sglang-kernel==0.4.4, torch==2.11.0" in plan(*newest, "--fp8-gemm-backend cutlass").fixes


@pytest.mark.parametrize(("gpu", "few", "many"), [("h200", "triton", "deep_gemm"), ("b200", "cutlass", "cutlass")])
def test_fp8_kernels_are_ranked_for_each_architecture(plan, model, gpu, few, many):
    bindings = plan(model(MOE | FP8), "--gpu", gpu, "--exclude-backend moe:flashinfer_trtllm").json["bindings"]

    def backends(kind, tokens):
        own = [each for each in bindings if (each["kind"], each["weight_format"]) == (kind, "fp8_block")]
        ranges = [(each["backend"], *(each.get("tokens") or (1, None))) for each in own]
        return {backend for backend, low, high in ranges if low <= tokens <= (high or tokens)}

    assert backends("quant", 1) == backends("moe", 1) == {few}
    assert backends("moe", 8192) == {many} and "triton" not in backends("quant", 8192)


def test_a_ranking_that_was_not_measured_on_the_gpu_gets_a_note(plan, model):
    folder = model(DENSE | FP8)
    (note,) = [each for each in plan(folder, "--gpu b200").json["notes"] if "unmeasured on sm100" in each]
    assert "quant:cutlass over triton" in note and "attention:triton over flashinfer" in note
    assert "unmeasured" not in plan(folder, "--gpu h200").notes
    assert "unmeasured" not in plan(folder, "--gpu b200 --attention-backend triton --fp8-gemm-backend cutlass").notes


@pytest.mark.parametrize(("measured_on", "noted"), [({"sm90"}, False), ({"sm89"}, True)])
def test_a_plugin_says_where_its_priority_was_measured(install, plan, model, measured_on, noted):
    install(acme=plugin(attention(measured_on=measured_on)))
    assert ("attention:acme over triton" in plan(model(DENSE), "--gpu h200").notes) == noted


def test_trtllm_mla_keeps_cuda_graphs_under_speculation(core, model):
    status, output, _ = core(
        "plan", model(DEEPSEEK), "--gpu b200 --attention-backend trtllm_mla --speculative-algorithm NGRAM"
    )
    assert status == 0 and "CUDA graphs up to" in output and "without CUDA graphs" not in output


def test_build_tools_are_found_without_activating_the_environment(core, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    core("flags")
    assert shutil.which("ninja") == str(Path(sysconfig.get_path("scripts"), "ninja"))
    assert os.get_exec_path()[0] == "/nowhere"
