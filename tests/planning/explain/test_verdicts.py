"""Verdicts must not mislead: fixes that give something up, suggested names, warnings, and padded weights."""

import shlex

import pytest

from core.api import ANY, UNQUANTIZED, MoEBackend, Offer
from tests.planning.support import DENSE, MOE, attention, attention_offer, plugin


def caveats(report):
    return ["; ".join(each["caveats"]) for each in report.json["fixes"]]


def test_a_fix_that_drops_a_workers_mode_is_last_and_says_so(install, core, plan, model):
    install()
    arguments = model(DENSE), "--gpu h100 --pp 2 --disaggregation-mode prefill"
    report = plan(*arguments)
    assert report.fixes == ["drop --pp-size", "use --tp-size 2 --pp-size 1", "drop --disaggregation-mode"]
    assert caveats(report) == ["", "", "the server is a plain one, not a prefill worker"]
    assert "Fix 3: drop --disaggregation-mode. This changes what is served: the server" in core("plan", *arguments)[1]


@pytest.mark.parametrize(
    ("flags", "caveat"),
    [
        ("--tool-call-parser nonesuch", "tool calls come back as plain text"),
        ("--lora-paths {folder}", "no LoRA adapter is served"),
        ("--ssl-keyfile key --host 0.0.0.0", "connections are not encrypted; only this host can reach the server"),
        ("--context-length 50000", "the context is 40,960 tokens, not 50,000"),
    ],
)
def test_a_fix_says_what_it_gives_up(install, plan, model, flags, caveat):
    install()
    folder = model(DENSE)
    assert caveat in caveats(plan(folder, "--gpu h100", flags.format(folder=folder)))[-1]


def test_only_another_spelling_of_a_parser_replaces_it(install, plan, model):
    install()
    folder = model(DENSE)
    assert plan(folder, "--gpu h100 --reasoning-parser DeepSeek_R1").fixes[0] == "use --reasoning-parser deepseek-r1"
    assert plan(folder, "--gpu h100 --reasoning-parser deepseek-r9").fixes == ["drop --reasoning-parser"]


def test_a_fix_shows_the_warnings_that_it_would_bring(install, core, plan, model):
    install()
    arguments = model(DENSE), "--gpu l4 --enable-lora --max-lora-rank 512 --lora-target-modules all"
    fixes = plan(*arguments).json["fixes"]
    brought = [[it["message"] for it in plan(shlex.join(each["args"])).json["warnings"]] for each in fixes]
    assert [each.get("warnings", []) for each in fixes] == brought and any(brought) and not all(brought)
    assert "  # Warning: the context is" in core("plan", *arguments)[1]


def test_a_name_is_suggested_only_if_its_pin_would_hold(install, plan, model):
    paged, latent = attention(offers=[attention_offer(page_size=64)]), [attention_offer(variant="mla")]
    install(acme=plugin(paged, attention("acme_mla", offers=latent)))
    accepted = plan(model(DENSE), "--gpu h100 --attention-backend acme_ml").refusal
    assert accepted.endswith("(did you mean acme?); installed for these layers are acme, torch, triton")
    refused = plan(model(DENSE), "--gpu h100 --attention-backend acmee --page-size 16")
    assert "did you mean" not in refused.refusal


@pytest.mark.parametrize(
    ("flags", "warning", "remedy"),
    [
        ("--gpu a10", "the context is", "use --tp-size 2"),
        ("--gpu h100 --max-total-tokens 4096", "the context is 4096 tokens", "drop --max-total-tokens"),
        ("--gpu h100 --attention-backend eager", "decoding runs without CUDA graphs", "drop --attention-backend"),
        ("--gpu h100 --tp 2 --dist-backend gloo", "decoding runs without CUDA graphs", "drop --dist-backend"),
    ],
)
def test_a_warning_stands_apart_with_flags_that_avoid_it(install, core, plan, model, flags, warning, remedy):
    install(acme=plugin(attention("eager", 1, [attention_offer(graph="none")])))
    (found,) = plan(folder := model(DENSE), flags).json["warnings"]
    assert found["message"].startswith(warning) and remedy in [each["summary"] for each in found["fixes"]]
    for fix in found["fixes"]:
        better = plan(shlex.join(fix["args"])).json
        assert (better["warnings"], better["context_length"], better["graph_batch_sizes"][-1]) == ([], 40960, 256)
    warnings, _, notes = core("plan", folder, flags)[1].partition("\nWarnings\n")[2].partition("\nNotes\n")
    assert warning in warnings and remedy in warnings and warning not in notes


def padding_experts(padding):
    sizes = dict.fromkeys(["device", "dtype", "experts", "top_k", "hidden", "intermediate", "routing"], ANY)
    offer = Offer(**sizes, weight_format=UNQUANTIZED, padding=padding)
    return plugin(MoEBackend(name="acme", priority=1000, offers=[offer], factory="nowhere:kernel"))


@pytest.mark.parametrize(("flags", "layers"), [("", 4), ("--pp 2", 2)])
def test_the_plan_counts_a_kernels_padding(install, plan, model, flags, layers):
    folder, weights = model(MOE | {"num_hidden_layers": 4}), []
    for padding in ((), ((1024, 1), (1, 512))):
        install(acme=padding_experts(padding))
        weights.append(plan(folder, "--gpu h200", flags).json["memory"]["weights"])
    assert weights[1] - weights[0] == layers * 128 * 3 * (1024 - 768) * 2048 * 2


@pytest.mark.parametrize("padding", [(64, 64), ((64, 64),), ((64, 0), (64, 64)), 64])
def test_a_plugin_with_malformed_padding_is_skipped(install, plan, model, padding):
    install(acme=padding_experts(padding))
    assert f"has the padding {padding!r}" in plan(model(DENSE), "--gpu h200").notes
