"""`core plan` for one worker, and for a pair."""

import shlex
from types import SimpleNamespace

import pytest

from core import Engine
from core.api import Library, TransferBackend, hookimpl
from core.errors import UsageError
from core.testing.models import read_tensors, write_checkpoint, write_tensors
from tests.planning.support import DEEPSEEK, DENSE, MOE

PREFILL, DECODE = "--gpu h200 --disaggregation-mode prefill", "--disaggregation-mode decode"
ACME = TransferBackend(name="acme", priority=5, factory="nowhere:Transport", requires=[Library("acme-rdma", ">=2")])


def transfers(*backends):
    return SimpleNamespace(core_transfer_backends=hookimpl(lambda: list(backends)))


def peer(*words):
    return f"--peer={shlex.quote(' '.join(map(str, words)))}"


def test_auto_takes_a_plugins_backend_only_if_its_library_is_there(plan, model, install):
    install(acme=transfers(ACME))
    folder = model(DENSE)
    assert plan(folder, PREFILL).json["disaggregation"] == {"mode": "prefill", "transfer_backend": "tcp"}
    report = plan(folder, PREFILL, "--assume acme-rdma==2.1")
    assert report.json["disaggregation"]["transfer_backend"] == "acme" and "acme has never run on sm90" in report.notes
    pinned = plan(folder, PREFILL, "--disaggregation-transfer-backend acme")
    assert "needs acme-rdma>=2 (it is not installed)" in pinned.refusal
    assert pinned.fixes == ["install acme-rdma==2", "use --disaggregation-transfer-backend tcp"]


@pytest.mark.parametrize(("name", "hint"), [("mooncake", "installed are tcp"), ("nixl", "plugins/kv_nixl")])
def test_an_absent_backend_gets_a_fix_that_keeps_the_mode(name, hint, plan, model, install):
    install()
    report = plan(model(DENSE), PREFILL, "--disaggregation-transfer-backend", name)
    assert hint in report.refusal and report.fixes == ["use --disaggregation-transfer-backend tcp"]


def test_the_list_of_plugins_says_which_transfer_backends_are_usable(core, install):
    install(acme=transfers(ACME))
    listed = core("plugins")[1]
    assert "transfer:acme  (from acme, priority 5)\n  here       not usable: needs acme-rdma>=2" in listed
    assert "transfer:tcp  (from core-serve, priority 0)\n  here       usable" in listed


def test_a_malformed_declaration_skips_its_plugin(plan, model, install):
    install(acme=transfers(TransferBackend(name="acme", priority=5, factory="nowhere:Transport", requires=["acme"])))
    assert "acme requires 'acme', which is neither a Library nor a Tool" in plan(model(DENSE), PREFILL).notes


def test_pipeline_stages_are_refused_with_a_fix_that_keeps_the_mode_and_the_gpus(plan, model):
    report = plan(model(DENSE), PREFILL, "--pp-size 2")
    assert "cannot have pipeline stages" in report.refusal and "use --tp-size 2 --pp-size 1" in report.fixes


def test_the_flags_need_a_mode_and_a_server(plan, model):
    assert (
        "no effect without --disaggregation-mode" in plan(model(DENSE), "--gpu h200 --disaggregation-timeout 5").notes
    )
    with pytest.raises(UsageError, match="disaggregation_mode is for `core serve`"):
        Engine(model(DENSE), disaggregation_mode="decode")


def test_a_pair_may_differ_in_parallelism_and_in_what_needs_no_draft_cache(plan, model):
    launch = f"python -m sglang.launch_server --model-path {model(DENSE)} {DECODE} --tp 4 --speculative-algorithm NGRAM"
    assert "the decode worker of --peer match" in plan(model(DENSE), PREFILL, "--tp 2", peer(launch)).notes


def test_a_pair_is_refused_by_name_with_a_fix_for_this_line(plan, model):
    report = plan(model(DENSE), PREFILL, "--page-size 16", peer(DECODE, "--page-size 64 --kv-cache-dtype fp8_e4m3"))
    assert report.refusal.splitlines() == [
        "the KV cache dtype is bfloat16 on the prefill worker and fp8_e4m3 on the decode worker",
        "the page size is 16 on the prefill worker and 64 on the decode worker",
    ]
    assert report.fixes == ["use --kv-cache-dtype fp8_e4m3, --page-size 64"]


def test_a_decode_workers_draft_must_be_on_the_prefill_worker_too(plan, model):
    folder, drafting = model(DEEPSEEK | {"num_nextn_predict_layers": 1}), "--speculative-algorithm EAGLE"
    shared = "--tp 2 --page-size 64"
    report = plan(folder, PREFILL, shared, peer(DECODE, shared, drafting))
    assert "the draft is absent on the prefill worker" in report.refusal and len(report.json["problems"]) == 1
    assert report.fixes == [f"use {drafting}"]
    assert plan(folder, PREFILL, shared, drafting, peer(DECODE, shared)).status == 0


def test_models_are_compared_by_architecture_config_and_weights(plan, model, tmp_path):
    def refusal(ours, theirs):
        return plan(ours, PREFILL, peer("--model-path", theirs, DECODE)).refusal

    assert refusal(model(DENSE), model(MOE)).startswith(
        "the model is Qwen3ForCausalLM on the prefill worker and Qwen3Moe"
    )
    assert "the model's rope_theta is absent on the prefill" in refusal(model(DENSE), model(DENSE | {"rope_theta": 5}))
    for name in ("base", "tuned"):
        write_checkpoint(tmp_path / name, "qwen3", head_dim=128)
    write_tensors(tmp_path / "tuned", {name: each * 1.01 for name, each in read_tensors(tmp_path / "base").items()})
    assert "the model's weight fingerprint is" in refusal(tmp_path / "base", tmp_path / "tuned")


def test_a_peer_must_be_servable_and_have_the_other_role(plan, model, core):
    folder = model(DENSE)
    assert plan(folder, PREFILL, peer(PREFILL)).fixes == ["use --disaggregation-mode decode"]
    refused = plan(folder, PREFILL, peer(DECODE, "--tp 3"))
    assert refused.refusal.startswith("--peer is refused: --tp-size 3") and not refused.fixes
    assert "in --peer, " in core("plan", folder, PREFILL, peer("--no-such-flag"))[2]
