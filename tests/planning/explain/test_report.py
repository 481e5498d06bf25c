"""The text of a plan, its figures, `--explain` and `--gpu all`."""

import json
import re
import shlex
from pathlib import Path

import pytest

from core.planning.wording import ranges
from tests.planning.support import (
    DEEPSEEK,
    DENSE,
    FP8,
    MOE,
    NVFP4,
    PROFILES,
    SPARSE,
    attention,
    attention_offer,
    plugin,
    write_model,
)

V32 = DEEPSEEK | SPARSE | {"num_hidden_layers": 61, "num_nextn_predict_layers": 1}
V32_NVFP4 = NVFP4 | {"exclude_modules": ["lm_head", "model.layers.61*", "*_a_proj*", "*_b_proj", "*indexer*"]}


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ([5, 0, 1, 2], "0-2, 5"),
        (range(5, 62, 6), "5, 11, ..., 59"),
        (set(range(62)) - set(range(5, 62, 6)), "0-61 but 5, 11, ..., 59"),
        ([0, 2, 4, 6, 9], "0, 2, 4, 6, 9"),
    ],
)
def test_layers_fold_into_ranges(numbers, text):
    assert ranges(numbers) == text


def test_deepseek_with_its_draft_fits_a_screen_in_plain_text(core, model):
    arguments = "plan", model(V32, V32_NVFP4), "--gpu b200 --tp 8 --speculative-algorithm EAGLE"
    output, memory = core(*arguments)[1], json.loads(core(*arguments, "--json")[1])["memory"]
    assert len(output.splitlines()) <= 30 and output.isascii() and "\x1b" not in output
    (bar,) = re.findall(r"\[(#+\++=+:+ *)\] 179.1 GiB", output)
    shares = {"#": memory["weights"] - memory["draft_weights"], "=": memory["kv"], ":": memory["reserve"]}
    assert len(bar) == 60 and all(abs(bar.count(c) - 60 * n / memory["total"]) < 2 for c, n in shares.items())


@pytest.mark.parametrize(
    ("page", "shows_notes"), [("README.md", False), ("docs/getting-started/moving-from-sglang.md", True)]
)
def test_the_pasted_launch_lines_show_real_output(core, tmp_path, monkeypatch, page, shows_notes):
    text = (Path(__file__).parents[3] / page).read_text()
    command, shown = re.search(r"```console\n\$ core (plan .*?')\n(Refused.*?)```", text, re.DOTALL).groups()
    write_model(tmp_path / shlex.split(command)[1], V32, V32_NVFP4)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "110")
    output = core(command)[1]
    assert shown == (output if shows_notes else output.split("\nNotes\n")[0])


def test_the_planning_guide_shows_real_output(core, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[3] / "docs/operators/planning.md").read_text()
    write_model(tmp_path / "DeepSeek-V3.2-NVFP4", V32, V32_NVFP4)
    write_model(tmp_path / "Qwen3-8B", DENSE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "110")
    examples = dict(re.findall(r"```console\n\$ core (.*?)\n(.*?)```", guide, re.DOTALL))
    assert examples and {command: core(command)[1].split("\nNotes\n")[0] for command in examples} == examples


def test_a_decode_step_reads_the_chosen_experts_and_no_embedding(plan, model):
    attention_weights = 2048 * (32 + 4 + 4) * 128 + 32 * 128 * 2048
    floor = plan(model(MOE), "--gpu h200").json["decode_floor"]
    assert floor["bytes"] == 2 * (48 * (attention_weights + 8 * 3 * 2048 * 768) + 151936 * 2048)
    assert floor["seconds"] == floor["bytes"] / 4.8e12


@pytest.mark.parametrize(("flags", "count"), [("", 3), ("--dp 2", 6), ("--max-running-requests 2", 2)])
def test_full_length_requests_are_counted_over_all_pools(plan, model, flags, count):
    report = plan(model(DENSE), "--gpu h100 --context-length 1024 --max-total-tokens 4000", flags)
    assert report.json["full_length_requests"] == count


def test_explain_says_why_each_candidate_won_or_lost(install, core, plan, model):
    others = [attention("slow", 1), attention("slow2", 1000), attention("odd", offers=[attention_offer(head_dim=8)])]
    install(acme=plugin(attention(), attention("barred"), *others))
    arguments = model(DENSE), "--gpu h100 --exclude-backend attention:barred --explain"
    report = plan(*arguments).json
    assert report["bindings"][0]["candidates"] == ["acme", "slow2", "triton", "slow"]
    assert {each["backend"]: each["lost_because"] for each in report["explanation"][0]["candidates"]} == {
        "acme": None,
        "slow2": "fits, but comes later by name",
        "triton": "fits, but has a lower priority",
        "slow": "fits, but has a lower priority",
        "odd": "cannot run head dim 128 (it takes 8)",
        "barred": "is ruled out by --exclude-backend",
        "torch": "is taken on a GPU only if pinned",
    }
    status, output, _ = core("plan", *arguments, "--attention-backend odd")
    assert status == 3 and re.search(r"\n +acme +1000  fits, but --attention-backend pins odd\n", output)


def test_gpu_all_finds_the_fewest_gpus_of_each_profile(core, plan, model):
    folder = model(MOE | FP8 | {"num_hidden_layers": 4, "num_experts": 4096})
    rows = {each["gpu"]: each for each in json.loads(core("plan", folder, "--gpu all --json")[1])["profiles"]}
    assert list(rows) == list(PROFILES)
    # 73 GiB of experts, whose width of 768 holds six scale blocks.
    sizes = {name: (rows[name]["layout"]["tp"], rows[name]["layout"]["ep"]) for name in ("h200", "l40s", "a10")}
    assert sizes == {"h200": (1, 1), "l40s": (2, 1), "a10": (4, 2)}
    assert plan(shlex.join(rows["a10"]["args"])).json["bindings"] == rows["a10"]["bindings"]


def test_gpu_all_says_why_a_profile_cannot_serve(core, model):
    status, output, _ = core("plan", model(DEEPSEEK, NVFP4), "--gpu all --tp 2 --moe-runner-backend flashinfer_trtllm")
    assert (
        status == 0 and re.search(r"\n  b200 +sm100 +2 +--tp 2 ", output) and re.search(r"\n  h100 +sm90 +-\n", output)
    )
    assert re.search(r"h100, h200, h20: .*cannot run device sm90", output)
    assert core("plan", model(DENSE), "--gpu all --enable-eplb")[0] == 3
