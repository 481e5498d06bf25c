"""GPU profiles that plugins add, and plugin flags that take free values."""

import json

import pytest

from core.api import Flag, GPUProfile
from core.planning.inputs.machine.hardware import MIB
from core.planning.inputs.plugins.registry import collect
from tests.planning.support import DENSE, SMALL, attention, attention_offer, plugin

A30 = GPUProfile("a30", "sm80", memory_mib=24_576, bandwidth_gb_s=933)
SPLITS = Flag(name="acme_splits", help="", default="8", check=int)


def test_a_plugins_profile_is_planned_for_surveyed_and_recognized_in_a_report(install, core, plan, model, tmp_path):
    install(acme=plugin(A30))
    (tmp_path / "report").write_text("CUDA available: True\nGPU 0: NVIDIA A30\ntorch: 2.11.0\ntriton: 3.6.0\n")
    for host in ("--gpu A30", f"--env-report {tmp_path / 'report'}"):
        report = plan(model(DENSE), host).json
        assert (report["device"], report["memory"]["total"]) == ("sm80", 24_576 * MIB)
    assert json.loads(core("plan", model(SMALL), "--gpu all --json")[1])["profiles"][-1]["gpu"] == "a30"


def test_only_a_profile_that_is_newer_than_the_first_release_yields(install, plan, model):
    install(acme=plugin(GPUProfile("b300", "sm103", 100_000, 1)), other=plugin(GPUProfile("h100", "sm80", 1, 1)))
    report = plan(model(DENSE), "--gpu b300")
    assert report.json["memory"]["total"] == 100_000 * MIB
    assert "yields the GPU profile name 'b300'" in report.notes and "'h100' is taken by core-serve" in report.notes


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (GPUProfile("A-30", "sm80", 1, 1), "cannot name a GPU profile"),
        (GPUProfile("all", "sm80", 1, 1), "cannot name a GPU profile"),
        (GPUProfile("a30", "8.0", 1, 1), "not one such as 'sm90'"),
        (GPUProfile("a30", "sm80", 24.5, 1), "memory_mib of a30 is 24.5, not an integer"),
        (GPUProfile("a30", "sm80", 0, 1), "must be above 0"),
        (attention(flags=[Flag(name="acme", help="", default="x", check=int)]), "default of --acme is invalid"),
        (attention(flags=[Flag(name="acme", help="", default=8)]), "default of --acme is invalid: it takes text"),
    ],
)
def test_a_malformed_declaration_skips_its_plugin(declaration, cause):
    assert cause in collect([("acme", plugin(declaration))]).failures[0]


def test_a_flag_without_choices_takes_any_text_that_its_check_passes(install, core, plan, model):
    path = Flag(name="acme_table", help="a file", default="")
    install(acme=plugin(attention(flags=[SPLITS, path])))
    report = plan(model(SMALL), "--gpu h100 --acme-splits=-12 --acme-table '/My Tables/100%.json'")
    assert report.json["options"] == {"acme_splits": "-12", "acme_table": "/My Tables/100%.json"}
    refused = plan(model(SMALL), "--gpu h100 --acme-splits many")
    assert "--acme-splits many is not supported; invalid literal for int()" in refused.refusal
    assert refused.fixes == ["drop --acme-splits"]
    assert "--acme-table VALUE" in core("plugins --gpu h100")[1] and "--acme-table VALUE" in core("plan --help")[1]


def test_an_offer_can_depend_on_a_free_value(install, plan, model):
    install(acme=plugin(attention(offers=[attention_offer(when={"acme_splits": "1"})], flags=[SPLITS])))
    assert plan(model(SMALL), "--gpu h100").backends("attention") == {"triton"}
    assert plan(model(SMALL), "--gpu h100 --acme-splits 1").backends("attention") == {"acme"}
