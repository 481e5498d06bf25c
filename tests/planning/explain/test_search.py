"""`--search`, and the layouts that it shares with `--gpu all`."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from tests.planning.support import DEEPSEEK, DENSE, FP8

LOAD = "rate=60,input=1024,output=256"
WITH_MTP = DEEPSEEK | FP8 | {"num_nextn_predict_layers": 1}


@pytest.fixture
def search(core, model):
    def run(config, *flags):
        status, output, errors = core("plan", model(config), "--search --json", *flags)
        report = json.loads(output)
        assert status == (0 if report["ok"] else 3), errors
        return report

    return run


def test_deployments_meet_the_targets_by_their_own_plans_and_come_cheapest_first(search, plan):
    prices = {"h200": 4, "l40s": 1, "l4": 0.1}
    flags = f"--workload {LOAD} --targets first_token_ms=300,per_token_ms=8 --prices h200=4,l40s=1,l4=0.1"
    report = search(DENSE, flags)
    assert "no layout meets the targets" in report["ruled_out"]["l4"]
    costs = [each["cost_per_hour"] for each in report["deployments"]]
    assert costs == sorted(each["gpus"] * prices[each["gpu"]] for each in report["deployments"]) and len(costs) == 2
    for each in report["deployments"]:
        assert each["output_tokens_per_s_per_gpu"] == pytest.approx(60 * 256 / each["gpus"])
        assert each["cost_per_million_tokens"] == pytest.approx(each["cost_per_hour"] / (60 * 256 * 3600) * 1e6)
        shares = [(it["args"], f"--workload rate={60 / it['copies']},input=1024,output=256") for it in each["servers"]]
        found = [plan(shlex.join(arguments), share).json["estimate"] for arguments, share in shares]
        assert sum(it["first_token_ms"] for it in found) <= 300 and found[-1]["per_token_ms"] <= 8
        assert not any("falls behind" in note for it in found for note in it["notes"])


def test_every_printed_command_is_accepted_and_the_chart_is_drawn(core, plan, model, tmp_path):
    flags = f"--gpu h200 --search --workload rate=40,input=256,output=2048,accept=4 --chart {tmp_path}/chart.svg"
    status, output, _ = core("plan", model(WITH_MTP), flags, "--targets per_token_ms=4")
    commands = re.findall(r"^  core serve (.*)", output, re.M)
    assert status == 0 and len(commands) >= 5 and "tokens a second for one user" in output
    assert all(plan(each, "--gpu h200").status == 0 for each in commands)
    assert any("--speculative-algorithm EAGLE" in each for each in commands)
    (line,) = ElementTree.parse(tmp_path / "chart.svg").iterfind("{*}polyline")
    xs, ys = zip(*(map(float, point.split(",")) for point in line.get("points").split()), strict=True)
    assert len(xs) > 3 and list(xs) == sorted(xs) and list(ys) == sorted(ys)  # In an SVG, y grows downwards.


def test_long_prompts_under_a_tight_token_target_get_separate_workers_that_match(search, plan):
    report = search(DENSE, "--gpu h100 --workload rate=40,input=16000,output=200 --targets per_token_ms=7")
    prefill, decode = (shlex.join(each["args"]) for each in report["deployments"][0]["servers"])
    assert "match" in plan(prefill, "--peer", shlex.quote(f"core serve {decode}")).notes


def test_an_fp8_cache_and_a_higher_request_limit_come_first_only_if_they_save_gpus(search):
    def best(load):
        return search(DENSE, "--gpu h200 --workload", load)["deployments"][0]["servers"][0]["args"]

    assert best("rate=1,input=128,output=128")[2:] == ["--gpu", "h200"]
    assert "--max-running-requests" in best("rate=1000,input=16,output=256")


def test_given_flags_are_kept(search):
    report = search(WITH_MTP, f"--gpu h200 --workload {LOAD} --tp 2 --kv-cache-dtype bf16")
    lines = [shlex.join(server["args"]) for each in report["deployments"] for server in each["servers"]]
    assert lines and all("--tp-size 2" in each and "--kv-cache-dtype bf16" in each for each in lines)
    assert not any("speculative" in each for each in lines)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--workload {LOAD} --attention-backend tritn", "did you mean triton?"),
        (f"--workload {LOAD} --enable-eplb", "--enable-eplb"),
        ("--workload rate=1,input=50000,output=1", "the context is 40,960"),
    ],
)
def test_a_search_that_finds_nothing_says_why(search, flags, cause):
    assert cause in search(DENSE, "--gpu h200", flags)["ruled_out"]["h200"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workload concurrency=1,input=1,output=1", "needs a rate"),
        (f"--workload {LOAD} --prices h2000=1", "did you mean h200?"),
        (f"--workload {LOAD} --gpu h100 --prices h200=1", "no price for --gpu h100"),
        (f"--workload {LOAD} --targets per_token_ms=0", "takes a positive number"),
        (f"--workload {LOAD} --chart chart.png", "should end in .svg"),
        (f"--workload {LOAD} --gpu h200 --tp 2 --chart .", "cannot be written"),
    ],
)
def test_mistakes_in_a_search_are_usage_errors(core, model, flags, cause):
    status, _, errors = core("plan", model(DENSE), "--search", flags)
    assert status == 2 and cause in errors


def test_gpu_all_finds_r1_on_l40s_which_plain_tp_cannot_serve(core, plan, model):
    folder = model(DEEPSEEK | FP8 | {"num_hidden_layers": 61})
    rows = json.loads(core("plan", folder, "--gpu all --context-length 32768 --json")[1])["profiles"]
    (l40s,) = (each for each in rows if each["gpu"] == "l40s")
    assert (l40s["layout"]["tp"], l40s["layout"]["pp"]) == (8, 3) and plan(shlex.join(l40s["args"])).status == 0
