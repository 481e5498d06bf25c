"""Saved plans, as `--diff` and `--expect` compare them."""

import json
from pathlib import Path

import pytest

from core import Engine
from core.api import Flag
from core.errors import RefusedError
from tests.planning.support import DENSE, FP8, MOE, SMALL, attention, attention_offer, plugin

SCHEMA_1 = Path(__file__).with_name("saved_plan_schema_1.json")
"""A plan saved by release 0.1.0. Never regenerate it: every later release must read it."""


@pytest.fixture
def save(install, core, tmp_path):
    def run(*arguments, encoding="utf-8"):
        install()
        (path := tmp_path / "plan.json").write_text(core("plan", *arguments, "--json")[1], encoding, newline="\r\n")
        return path

    return run


def stack_changes(report):
    return [(each["subject"], each["before"], each["after"]) for each in report.json["changes"] if each["of_stack"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_same_plan_has_no_changes(save, core, plan, model, encoding):
    arguments = model(MOE), "--gpu h200 --tp 2 --speculative-algorithm NGRAM"
    path = save(*arguments, encoding=encoding)
    assert plan(*arguments, "--diff", path, "--expect", path).json["changes"] == []
    assert f"Same stack as {path}" in core("plan", *arguments, "--diff", path)[1]


def test_a_stack_from_before_there_were_timings_is_kept_with_a_note(save, plan, model, monkeypatch):
    arguments = model(DENSE | FP8), "--gpu h200"
    with monkeypatch.context() as earlier:
        earlier.setattr("core.planning.solve.make_plan.built_in_timings", lambda _: ())
        path = save(*arguments)
    assert plan(*arguments).backends("quant") == {"triton", "cublaslt"}
    kept = plan(*arguments, "--expect", path)
    assert kept.backends("quant") == {"triton"} and "a new plan may be faster" in kept.notes


def test_a_new_plugin_shows_in_the_diff_and_is_refused_until_it_is_excluded(save, install, core, plan, model):
    arguments = model(DENSE), "--gpu h100"
    path = save(*arguments)
    install(acme=plugin(attention(offers=[attention_offer(phase="decode", page_size=64)])))
    status, output, _ = core("plan", *arguments, "--diff", path)
    assert status == 0 and "2 changes to the stack" in output and "page size: 16 -> 64" in output
    assert "target layers 0-35, attention (decode): triton from core-serve -> acme from acme" in output
    assert plan(*arguments, "--expect", path).fixes == ["use --page-size 16", "use --exclude-backend attention:acme"]


@pytest.mark.parametrize(
    "flags",
    ["--speculative-algorithm NGRAM --speculative-num-steps 2", "--nnodes 2", "--acme-tiles b"],
)
def test_a_flag_that_was_lost_is_one_cause_and_a_fix_brings_it_back(install, core, plan, model, tmp_path, flags):
    tiles = Flag(name="acme_tiles", help="", choices=["a", "b"], default="a")
    install(acme=plugin(attention(flags=[tiles])))
    arguments = model(SMALL), "--gpu h100 --tp 2"
    (path := tmp_path / "plan.json").write_text(core("plan", *arguments, flags, "--json")[1])
    report = plan(*arguments, "--expect", path)
    assert len(report.json["problems"]) == 1 and report.fixes[0].startswith(f"use {flags}")


def test_versions_and_estimates_are_shown_but_not_enforced(save, plan, model):
    arguments = model(DENSE), "--gpu h100"
    path = save(*arguments)
    report = plan(*arguments, "--assume triton==3.7 --max-total-tokens 64Ki --expect", path, "--diff", path)
    assert report.status == 0 and stack_changes(report) == []
    assert "triton: 3.6.0 -> 3.7" in report.notes and "-> 65,536" in report.notes


def test_serve_and_the_engine_refuse_another_stack(save, core, model):
    arguments = (folder := model(SMALL)), "--device cpu --load-format dummy"
    path = save(*arguments, "--dtype bfloat16")
    status, _, errors = core("serve", *arguments, "--port 0 --expect", path)
    assert status == 3 and f"dtype: --expect {path} has bfloat16, but this plan has float32" in errors
    assert "Fix: use --dtype bfloat16\n" in errors
    with pytest.raises(RefusedError, match="has bfloat16"):
        Engine(folder, device="cpu", load_format="dummy", expect=str(path))


def test_going_from_servable_to_refused_or_back_is_a_change(save, core, plan, model):
    folder = model(SMALL)
    path = save(folder, "--gpu h100")
    assert stack_changes(plan(folder, "--gpu h100 --tp 3 --diff", path)) == [("verdict", "servable", "refused")]
    path = save(folder, "--gpu h100 --tp 3")
    assert stack_changes(plan(folder, "--gpu h100 --diff", path)) == [("verdict", "refused", "servable")]
    assert core("plan", folder, "--expect", path)[0] == 2


def test_a_plan_from_the_first_release_is_read_whatever_fields_it_gains(install, plan, model, tmp_path):
    install()
    grown = json.loads(SCHEMA_1.read_text()) | {"later": [1]}
    for part in (grown["kv"], grown["layout"], *grown["bindings"]):
        part["later"] = {}
    (path := tmp_path / "grown.json").write_text(json.dumps(grown))
    for saved in (SCHEMA_1, path):
        assert plan(model(SMALL), "--device cpu --expect", saved).status == 0
        changes = stack_changes(plan(model(SMALL), "--device cpu --page-size 8 --diff", saved))
        assert changes == [("page size", "16", "8")]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "it is empty"),
        ("Servable: m on CPU", "is not the output of `core plan --json`"),
        ("[]", "it has no schema"),
        ('{"schema": 2}', "has schema 2, and core"),
        ('{"schema": 1, "ok": true, "bindings": [{"role": 1}]}', "$.bindings[0].role"),
    ],
)
@pytest.mark.parametrize("flag", ["--diff", "--expect"])
def test_a_file_that_is_no_plan_is_a_usage_error(core, model, tmp_path, flag, text, complaint):
    (path := tmp_path / "plan.json").write_text(text)
    status, _, errors = core("plan", model(SMALL), flag, path)
    assert status == 2 and complaint in errors
