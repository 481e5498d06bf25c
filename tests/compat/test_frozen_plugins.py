"""A release's own plugins, and what its `core new-plugin` wrote, must load, negotiate and run on today's core."""

import json

import pytest

from tests.compat import frozen, saved_files, support
from tests.compat.support import assert_none, needs_triton, read

pytestmark = needs_triton


@pytest.fixture(scope="module")
def plugins(release, tmp_path_factory):
    return frozen.unpack(release, tmp_path_factory.mktemp("plugins"))


@pytest.fixture(scope="module")
def call(plugins):
    """`call(function, *arguments)` runs it where the frozen plugins are installed."""
    with frozen.process_with(plugins) as process:
        yield lambda *what: process.submit(*what).result()


def test_every_module_imports_and_every_backend_loads(release, plugins, call):
    assert_none(call(frozen.import_faults, plugins))
    expected = [*read(release, "plans.json")["backends"], *(f"{kind}:scaffold-{kind}" for kind in frozen.KINDS)]
    missing = set(expected) - set(call(saved_files.installed_backends))
    assert not missing, call(support.core, "plugins", "--gpu=h100").output.splitlines()[-1]


def test_they_negotiate_the_saved_plans(release, call, tmp_path):
    for name in read(release, "plans.json")["commands"]:
        saved = read(release, f"plans/{name}.json")
        assumed = [f"--assume={each}=={version}" for each, version in saved["libraries"].items()]
        flags = assumed if saved["device"] != "cpu" else []
        assert_none(call(saved_files.replay_faults, release, name, tmp_path, *flags))


def test_the_scaffolds_run_a_model(call, tmp_path):
    settings = "gemm_backend", "moe_runner_backend", "attention_backend", "speculative_algorithm"
    pins = {setting: f"scaffold-{kind}" for setting, kind in zip(settings, frozen.KINDS, strict=True)}
    bound = call(frozen.generate_like_transformers, tmp_path, "tiny-moe", pins)
    assert bound == {f"core-scaffold-{kind}" for kind in frozen.KINDS}


def test_sparse_attention_runs_a_model(call, tmp_path):
    assert "core-attn-nsa" in call(frozen.generate_like_transformers, tmp_path, "tiny-sparse", {})


@pytest.mark.parametrize("pattern", ["FF", "FS"])
def test_sparse_attention_is_passed_over_for_glms_indexer(call, tmp_path, pattern):
    glm = {"architectures": ["GlmMoeDsaForCausalLM"], "num_hidden_layers": 2, "index_topk_pattern": pattern}
    (tmp_path / "config.json").write_text(json.dumps(support.MODELS["tiny-sparse"] | glm))
    flags = "--gpu=h200", "--nsa-prefill-backend=torch", "--nsa-decode-backend=torch"  # These take any sizes.
    refusal = " ".join(call(support.core, "plan", str(tmp_path), *flags).output.split())
    assert "Refused" in refusal and "index rope interleaved" in refusal
    assert ("shares picks True" in refusal) == ("S" in pattern)


@pytest.mark.parametrize(
    ("name", "interpret", "case"),
    [
        ("speculative:eagle", False, "draft_kind=mtp"),
        ("quant:triton_int4", True, "weight_format=awq_g32,rows=32,columns=64"),
        ("moe:triton_int4", True, "weight_format=gptq_g32,experts=2,top_k=1"),
    ],
)
def test_a_backend_passes_a_case_of_core_verify(call, name, interpret, case):
    call(frozen.verify, name, interpret, 1, case)
