"""`core new-plugin` and `core verify`, as a plugin author uses them."""

import json
import runpy
from unittest import SkipTest

import pytest

from core import Engine
from core.api import API_VERSION
from core.testing import assert_verified, cases, check
from core.testing.models import assert_matches, greedy, random_prompt
from tests.testing.planted import LINEAR

PINS = {
    "quant": "gemm_backend",
    "moe": "moe_runner_backend",
    "attention": "attention_backend",
    "speculative": "speculative_algorithm",
}
UNQUANTIZED = "weight_format=ANY", 'weight_format="unquantized"'


@pytest.mark.parametrize("kind", PINS)
def test_a_new_plugin_passes_its_test_is_a_candidate_and_runs_a_model(scaffold, plan, tiny, tmp_path, kind):
    name, (folder, model) = scaffold(kind), tiny("qwen3-moe")
    runpy.run_path(tmp_path / name / "tests/test_claims.py")["test_it_does_all_that_it_declares"]()

    report = plan(folder, "--device cpu", f"--speculative-algorithm {name}" if kind == "speculative" else "")
    assert all(name in each["candidates"] for each in report.json["bindings"] if each["kind"] == kind)
    assert (name in report.backends(kind)) == (kind == "speculative")

    engine = Engine(folder, device="cpu", skip_tokenizer_init=True, max_total_tokens=256, **{PINS[kind]: name})
    assert {each.backend for each in engine.plan.bindings if each.kind == kind} == {name}
    assert_matches(model, random_prompt(21), *engine.generate([random_prompt(21)], greedy()))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("moe ../up", "cannot be a plugin's name"),
        ("moe 'my kernel'", "cannot be a plugin's name"),
        ("moe 4bit", "cannot be a plugin's name"),
        ("moe auto", "cannot be called auto"),
        ("moe triton", "taken by core-serve"),
        ("speculative NGram", "algorithm NGRAM is taken by core-serve"),
        ("family llama", "model family name llama is taken by core-serve"),
        ("format nvfp4", "weight format name nvfp4 is taken by core-serve"),
        ("moe serve", "would replace one of that name"),
        ("moe mine", "cannot make the folder mine: File exists"),
        ("norm mine", "invalid choice: 'norm'"),
    ],
)
def test_a_name_that_cannot_work_is_refused_and_nothing_is_touched(core, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    status, _, errors = core("new-plugin", arguments)
    assert status and cause in errors
    assert [each.name for each in tmp_path.rglob("*")] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("torhc", "no installed backend is called torhc (did you mean torch?)"),
        ("moe:torch --offer 3", "there is no offer 3"),
        ("moe:torch --case hiden=8", "no trait or flag called hiden (did you mean hidden?)"),
        ("moe:torch --case hidden=wide", "'wide' where a number belongs"),
        ("family:lama", "(did you mean family:llama?)"),
        ("family:llama --case rows=8", "--case is for backends"),
        ("family:gemma --offer 9", "has no tiny config 9"),
        ("--case hidden=8", "take a backend's name"),
        ("torch --interpret --bench", "says nothing of hardware"),
        ("torch --jobs 0", "not a whole number above 0"),
    ],
)
def test_a_mistaken_verify_says_what_is_wrong(core, arguments, cause):
    status, _, errors = core("verify", arguments)
    assert status == 2 and cause in errors


def test_verify_fails_when_a_named_backend_could_not_run(scaffold, core):
    name = scaffold("quant", "device=ANY", 'device="sm75"')
    status, output, _ = core("verify quant:torch", name, "--case bias=false")
    assert status == 1 and "not run  it is for sm75" in output
    assert f"quant:torch: 2 cases passed\nquant:{name}: nothing ran" in output
    with pytest.raises(AssertionError, match="nothing ran"):
        assert_verified(name)


def test_a_plugin_that_did_not_load_is_named_with_the_cause(scaffold, core):
    name = scaffold("moe", f"CORE_API_VERSION = {API_VERSION}", "CORE_API_VERSION = 99")
    status, _, errors = core("verify", name)
    assert status == 2 and f"plugin core-{name} was skipped" in errors and "version 99 of core.api" in errors


def test_a_crash_fails_its_own_case_alone(scaffold, core):
    crash = "        if bias is not None:\n            __import__('os').kill(__import__('os').getpid(), 9)\n"
    status, output, _ = core("verify --jobs 2", scaffold("quant", *UNQUANTIZED, LINEAR, crash + LINEAR))
    assert status == 1 and "its process ended: Killed" in output and "--case bias=True" in output
    assert [line.split()[1:] for line in output.splitlines() if "FAILED" in line] == [
        ["bias", "True"],
        ["setting", "up"],
    ]


def test_a_hang_is_ended_by_the_time_limit(scaffold, core):
    name = scaffold("quant", LINEAR, "        __import__('threading').Event().wait()\n")
    status, output, _ = core("verify --time-limit 1", name)
    assert status == 1 and "nothing ran, and time ran out" in output


def test_kernels_that_are_not_built_are_not_run_and_the_record_says_so(scaffold, core, tmp_path):
    """The kernel with a bias is built for only one shape, which `core verify` has to find."""
    lacking = "x.dtype.itemsize == 2 or (bias is not None and matrix.shape != (256, 328))"
    unbuilt = f"        if {lacking}:\n            raise FileNotFoundError\n{LINEAR}"
    declared = "offers=[offer],", 'offers=[offer], unbuilt_errors=["FileNotFoundError"],'
    name = scaffold("quant", *UNQUANTIZED, LINEAR, unbuilt, *declared)
    assert core("verify --device cpu --record records", name)[0] == 0
    (offer,) = json.loads((tmp_path / f"records/cpu/quant-{name}.json").read_text())["offers"]
    claims = {(claim["name"], claim["status"]): claim.get("values") for claim in offer["claims"]}
    assert (claims["dtype", "passed"], claims["dtype", "not run"]) == (["float32"], ["bfloat16", "float16"])
    assert claims["bias", "passed"] == ["False", "True"]
    with pytest.raises(SkipTest, match="not built"):
        check(next(each for each in cases(name) if each.need.dtype == "float16"))


def test_verify_times_a_backend_beside_the_others_that_fit(scaffold, core, monkeypatch):
    monkeypatch.setattr("core.testing.conformance.timing._SECONDS", 0)
    status, output, _ = core(
        "verify --device cpu --bench --case phase=decode,head_dim=8", name := scaffold("attention")
    )
    heading, *rows = output.splitlines()[-3:]
    assert status == 0 and "64 x 1,024 tokens" in heading
    assert [(row.split()[0], row.count("µs")) for row in rows] == [(name, 2), ("torch", 2)]
