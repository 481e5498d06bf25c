"""`core plan` sizes the host tier, checks it against the host's memory, and accounts for each `--hicache-*` flag."""

import pytest

from core.api import KVLayout
from tests.planning.support import DENSE, attention, attention_offer, plugin

ON = "--gpu h100 --enable-hierarchical-cache"
REPORT = "CUDA available: True\nGPU 0,1: NVIDIA H100\nGPU 0,1 Compute Capability: 9.0\nHost Memory: 102400 MiB\n"
REPORT += "torch: 2.11.0\ntriton: 3.6.0\n"


def test_the_ratio_or_the_size_sets_the_tier_and_its_staging_is_reserved(plan, core, model):
    folder = model(DENSE)
    plain, by_ratio = plan(folder, "--gpu h100").json, plan(folder, ON, "--hicache-ratio 3").json
    assert plain["kv"]["host"] is None and by_ratio["memory"]["reserve"] - plain["memory"]["reserve"] == 2**27
    assert by_ratio["kv"]["host"]["tokens"] == 3 * by_ratio["kv"]["tokens"]
    assert by_ratio["kv"]["host"]["bytes"] == 3 * by_ratio["memory"]["kv"]
    by_size = plan(folder, ON, "--hicache-size 100 --hicache-ratio 3")
    assert 0.999e11 < by_size.json["kv"]["host"]["bytes"] <= 1e11 and "--hicache-ratio has no effect" in by_size.notes
    assert "the host's memory is unknown" in by_size.notes
    assert "93.1 GiB of host memory, write_through" in core("plan", folder, ON, "--hicache-size 100")[1]


def test_a_tier_beyond_the_hosts_memory_is_refused_with_a_size_that_fits_all_ranks(plan, model, tmp_path):
    (path := tmp_path / "env.txt").write_text(REPORT)
    report = plan(model(DENSE), f"--env-report {path} --tp 2 --enable-hicache")
    assert "for each of 2 ranks, but the host's 100.0 GiB of memory" in report.refusal
    assert "use --hicache-size 48.0" in report.fixes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--disable-radix-cache", "which --disable-radix-cache turns off"),
        ("--hicache-size 1e-6", "no room for a KV page"),
    ],
)
def test_a_tier_that_could_hold_nothing_is_refused(plan, model, flags, cause):
    report = plan(model(DENSE), ON, flags)
    assert cause in report.refusal and report.fixes


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--hicache-io-backend direct --hicache-mem-layout page_first", "--hicache-mem-layout have no effect"),
        ("--hicache-storage-backend file", "the only tier below the device is host memory"),
        ("--hicache-write-policy write_through_selective", "is taken as write_through"),
        ("--hicache-ratio .7", "mostly repeats"),
    ],
)
def test_flags_that_do_less_than_in_sglang_get_a_note(plan, model, flags, note):
    assert note in plan(model(DENSE), ON, flags).notes


@pytest.mark.parametrize("has_buffers", [False, True])
def test_a_layout_without_buffers_is_passed_over_or_refused_by_name(plan, model, install, has_buffers):
    declared = {"variants": {"gqa"}, "bytes_per_token": lambda _: 4096, "factory": "a:b", "has_buffers": has_buffers}
    install(acme=plugin(KVLayout(name="joined", **declared), attention(offers=[attention_offer(kv_layout="joined")])))
    assert plan(model(DENSE), "--gpu h100").json["kv"]["layout"] == "joined"
    assert plan(model(DENSE), ON).json["kv"]["layout"] == ("joined" if has_buffers else "paged")
    pinned = plan(model(DENSE), ON, "--attention-backend acme")
    assert has_buffers or "the KV layout joined does not declare has_buffers" in pinned.refusal
    assert (pinned.status == 0) == has_buffers and (has_buffers or "drop --attention-backend" in pinned.fixes)
