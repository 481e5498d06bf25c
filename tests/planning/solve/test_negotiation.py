"""Offers, `auto`, pins and defects, with plugins that the tests define."""

from itertools import permutations

import pytest

from core.api import (
    ANY,
    AttentionNeed,
    Between,
    Flag,
    KnownDefect,
    Library,
    MultipleOf,
    Offer,
    QuantBackend,
    Tool,
)
from tests.planning.support import DENSE, FP8, MOE, NVFP4, SMALL, attention, attention_offer, plugin

WINDOWED = DENSE | {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 30}
DEFECT = KnownDefect(
    library=Library("acme-lib", ">=2,<2.3"),
    traits={"phase": "decode"},
    summary="it reads one page too far",
    link="https://example.com/7",
    fixed_in="2.3",
)


def need(**changes):
    shape = {"kv_heads": 8, "group_size": 4, "head_dim": 128, "scale": 0.1, "page_size": 16, "kv_layout": "paged"}
    return AttentionNeed(device="sm100", dtype="bfloat16", kv_dtype="bfloat16", phase="decode", **shape | changes)


@pytest.fixture
def h100(plan, model):
    return lambda *flags, config=DENSE, exported=None: plan(model(config, exported), "--gpu h100", *flags)


@pytest.mark.parametrize(
    ("accepted", "inside", "outside"),
    [
        (128, 128, 64),
        ({64, 128}, 64, 96),
        (MultipleOf(32), 96, 80),
        (MultipleOf(32, up_to=128), 128, 160),
        (Between(64, 128), 64, 63),
        (Between(64, 128), 128, 129),
    ],
)
def test_an_offer_takes_a_value_a_set_a_multiple_or_a_range(accepted, inside, outside):
    offer = attention_offer(head_dim=accepted)
    assert offer.objections(need(head_dim=inside)) == []
    assert [(each.trait, each.needed) for each in offer.objections(need(head_dim=outside))] == [("head_dim", outside)]


@pytest.mark.parametrize(
    ("trait", "value"), [("window", 512), ("soft_cap", 30.0), ("mask", "tree"), ("variant", "mla")]
)
def test_a_trait_that_an_offer_leaves_out_takes_only_its_neutral_value(trait, value):
    assert attention_offer().objections(need()) == []
    assert [each.trait for each in attention_offer().objections(need(**{trait: value}))] == [trait]
    assert attention_offer(**{trait: ANY}).objections(need(**{trait: value})) == []


def test_a_check_is_asked_only_about_needs_whose_traits_match():
    offer = attention_offer(head_dim=128, check=lambda need: [f"dislikes {need.heads} heads"])
    assert offer.objections(need()) == ["dislikes 32 heads"]
    assert [each.trait for each in offer.objections(need(head_dim=64))] == ["head_dim"]
    assert attention_offer(check=lambda need: "has one reason").objections(need()) == ["has one reason"]


def test_auto_takes_the_highest_priority_that_fits_layer_by_layer(install, h100):
    install(acme=plugin(attention()))
    decode = [each for each in h100(config=WINDOWED).json["bindings"] if each["phase"] == "decode"]
    assert {each["backend"]: each["layers"] for each in decode} == {"acme": [*range(30)], "triton": [*range(30, 36)]}


def test_ties_go_by_name_whatever_the_order_of_discovery(install, h100):
    for names in permutations(["b", "a", "c"]):
        install(**{name: plugin(attention(name)) for name in names})
        assert h100().backends("attention") == {"a"}


def test_an_offers_own_priority_splits_prefill_from_decode(install, h100):
    offers = [attention_offer(phase="prefill"), attention_offer(phase="decode", priority=-1)]
    install(acme=plugin(attention(offers=offers)))
    report = h100()
    assert report.backends("attention", phase="prefill") == {"acme"}
    assert report.backends("attention", phase="decode") == {"triton"}


def test_a_newer_architecture_is_not_taken_for_an_older_one(install, plan, model):
    install(acme=plugin(attention(offers=[attention_offer(device="sm100")])))
    assert plan(model(DENSE), "--gpu b200").backends("attention") == {"acme"}
    assert plan(model(DENSE), "--gpu rtx5090").backends("attention") == {"triton"}


def test_the_page_size_follows_the_best_backend_unless_it_is_given(install, h100):
    install(acme=plugin(attention(offers=[attention_offer(page_size=48)])))
    free, given = h100(), h100("--page-size 16")
    assert (free.backends("attention"), free.json["kv"]["page_size"]) == ({"acme"}, 48)
    assert (given.backends("attention"), given.json["kv"]["page_size"]) == ({"triton"}, 16)


def test_backends_that_share_no_page_size_cannot_share_a_cache(install, h100):
    install(
        **{f"p{size}": plugin(attention(f"p{size}", offers=[attention_offer(page_size=size)])) for size in (16, 64)}
    )
    report = h100("--prefill-attention-backend p16 --decode-attention-backend p64")
    assert "page size" in report.refusal and report.fixes


@pytest.mark.parametrize("kind", ["attention", "moe"])
def test_on_a_gpu_the_reference_is_used_only_if_pinned(install, h100, kind):
    install()
    report = h100(f"--exclude-backend {kind}:triton", config=MOE)
    assert "triton is ruled out by --exclude-backend" in report.refusal
    assert report.fixes == ["drop --exclude-backend"]
    assert h100("--attention-backend torch --moe-runner-backend torch", config=MOE).backends(kind) == {"torch"}


def test_what_only_auto_requires_does_not_stop_a_pin(install, h100):
    install(acme=plugin(attention(auto_requires=[Library("acme-prebuilt")])))
    report = h100()
    assert report.backends("attention") == {"triton"}
    assert "passed over attention:acme, which needs acme-prebuilt" in report.notes
    assert h100("--attention-backend acme").backends("attention") == {"acme"}
    assert h100("--assume acme-prebuilt==1").backends("attention") == {"acme"}


def test_a_check_that_raises_costs_only_its_own_backend(install, h100):
    install(acme=plugin(attention(offers=[attention_offer(check=lambda need: 1 / 0)])))
    assert h100().backends("attention") == {"triton"}
    assert "ZeroDivisionError" in h100("--attention-backend acme").refusal


def test_a_narrower_pin_wins_and_an_alias_names_a_backend(install, h100):
    install(acme=plugin(attention(priority=-1, aliases=["old_name"])))
    report = h100("--attention-backend old_name --decode-attention-backend triton")
    assert report.backends("attention", phase="prefill") == {"acme"}
    assert report.backends("attention", phase="decode") == {"triton"}


def test_a_pin_is_refused_where_it_does_not_fit_with_every_reason_and_both_sides(install, h100):
    install(acme=plugin(attention(offers=[attention_offer(head_dim={64, 256})], requires=[Library("acme-lib")])))
    first, second = h100("--attention-backend acme", config=WINDOWED).refusal.splitlines()
    assert first == (
        "target layers 0-29, attention (prefill, decode): --attention-backend pins acme, which "
        "cannot run head dim 128 (it takes 64, 256); needs acme-lib (it is not installed)"
    )
    assert "layers 30-35" in second and "window 1024 (it takes 0)" in second


@pytest.mark.parametrize(
    ("flag", "config", "exported", "pinned"),
    [
        ("--fp8-gemm-backend", DENSE | FP8, None, {"fp8_block"}),
        ("--fp8-gemm-backend", DENSE, NVFP4, set()),
        ("--fp4-gemm-backend", DENSE, NVFP4, {"nvfp4"}),
        ("--fp4-gemm-backend", DENSE | FP8, None, set()),
        ("--gemm-backend", DENSE | FP8, None, {"fp8_block", "unquantized"}),
    ],
)
def test_a_gemm_pin_matches_its_own_formats_or_gets_a_note(install, h100, flag, config, exported, pinned):
    offer = Offer(device=ANY, dtype=ANY, weight_format=ANY, rows=ANY, columns=ANY)
    install(acme=plugin(QuantBackend(name="acme", priority=-1, offers=[offer], factory="nowhere:kernel")))
    report = h100(flag, "acme", config=config, exported=exported)
    assert {each["weight_format"] for each in report.json["bindings"] if each["backend"] == "acme"} == pinned
    assert (f"{flag} acme matches no layer" in report.notes) == (not pinned)


def test_a_gemm_pin_binds_the_formats_that_its_backend_offers_and_is_never_ignored(install, h100):
    offer = Offer(device=ANY, dtype="bfloat16", weight_format="fp8_block", rows=ANY, columns=ANY)
    install(acme=plugin(QuantBackend(name="acme", priority=-1, offers=[offer], factory="nowhere:kernel")))
    report = h100("--gemm-backend acme", config=DENSE | FP8)
    assert report.backends("quant", weight_format="fp8_block") == {"acme"}
    assert report.backends("quant", head=True) == {"triton"}
    assert "--gemm-backend acme leaves the unquantized layers to auto" in report.notes

    assert "cannot run dtype float16" in h100("--gemm-backend acme --dtype half", config=DENSE | FP8).refusal
    for flags, config in [("", DENSE), ("--fp8-gemm-backend triton", DENSE | FP8)]:
        refusal = h100("--gemm-backend acme", flags, config=config).refusal
        assert "--gemm-backend pins acme, which cannot run weight format unquantized" in refusal


def test_a_backend_that_nothing_provides_is_a_refusal_with_the_nearest_name(h100):
    report = h100("--attention-backend tritn")
    assert "no installed plugin provides this backend (did you mean triton?)" in report.refusal
    assert report.fixes == ["use --attention-backend triton", "drop --attention-backend"]


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--exclude-backend acme", "names no installed backend (did you mean attention:acme?)"),
        ("--exclude-backend attention:acme --attention-backend acme", "another flag pins this backend"),
        ("--assume tritn==3.6", "no effect for tritn, which no backend asks for (did you mean triton?)"),
        ("--enable-dp-attention", "--enable-dp-attention has no effect without --dp-size"),
        ("--revision v2", "--revision has no effect on a folder"),
        (
            "--swa-full-tokens-ratio 0.5",
            "--swa-full-tokens-ratio has no effect on a model without sliding-window layers",
        ),
        ("--cuda-graph-max-bs 512", "--cuda-graph-max-bs 512 has no effect: a step has at most 256 requests"),
        ("--cuda-graph-max-bs 8 --disable-cuda-graph", "has no effect: there are no graphs"),
        ("--attention-backend triton --acme-tiles big", "--acme-tiles has no effect"),
        (
            "--attention-backend torch --prefill-attention-backend acme --decode-attention-backend acme",
            "--attention-backend torch has no effect",
        ),
    ],
)
def test_a_flag_that_changes_nothing_gets_a_note(install, h100, flags, note):
    install(acme=plugin(attention(flags=[Flag(name="acme_tiles", help="", choices=["big", "wee"], default="wee")])))
    report = h100(flags)
    assert report.status == 0 and note in report.notes


@pytest.mark.parametrize(
    ("version", "decode"), [("1.9", "acme"), ("2.0", "triton"), ("2.2.9rc1", "triton"), ("2.3", "acme")]
)
def test_auto_avoids_a_known_defect_only_in_its_versions_and_traits(install, h100, version, decode):
    install(acme=plugin(attention(defects=[DEFECT])))
    report = h100(f"--assume acme-lib==2.1 --assume Acme_Lib=={version}")
    assert report.backends("attention", phase="prefill") == {"acme"}
    assert report.backends("attention", phase="decode") == {decode}
    assert (DEFECT.summary in report.notes) == (decode != "acme")


def test_a_known_defect_refuses_a_pin_and_the_fix_is_the_release_without_it(install, h100):
    install(acme=plugin(attention(defects=[DEFECT])))
    report = h100("--assume acme-lib==2.1 --attention-backend acme")
    assert all(each in report.refusal for each in ("(decode)", DEFECT.summary, DEFECT.link, "fixed in 2.3"))
    assert report.fixes == ["drop --attention-backend", "install acme-lib==2.3"]


@pytest.mark.parametrize(("tool", "backend"), [("sh", "acme"), ("no-such-compiler", "torch")])
def test_this_hosts_libraries_and_tools_are_looked_up(install, plan, model, tool, backend):
    install(acme=plugin(attention(requires=[Library("pluggy", ">=1"), Tool(tool)])))
    report = plan(model(DENSE | {"num_hidden_layers": 1, "vocab_size": 256}), "--device cpu --context-length 64")
    assert report.backends("attention") == {backend}


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_only_a_decode_backend_that_cannot_be_captured_turns_graphs_off(install, h100, phase):
    install(acme=plugin(attention(offers=[attention_offer(phase=phase, graph="none")])))
    report = h100("--cuda-graph-max-bs 20")
    assert report.json["graph_batch_sizes"] == ([1, 2, 4, 8, 16, 20] if phase == "prefill" else [])
    assert ("cannot capture attention:acme" in report.notes) == (phase == "decode")


def test_a_backend_is_marked_only_on_devices_where_it_never_ran(install, core, plan, model):
    install(acme=plugin(attention(offers=[attention_offer(device={"sm90", "sm100"})], has_run_on={"sm90"})))
    assert "never run" not in plan(model(DENSE), "--gpu h100").notes
    assert "never run on sm100, so only the start-up probe vouches for them: attention:acme" in (
        plan(model(DENSE), "--gpu b200").notes
    )
    (section,) = [each for each in core("plugins")[1].split("\n\n") if each.startswith("attention:acme")]
    assert section.endswith("never run  on sm100")


def test_an_offer_is_enabled_only_by_its_flag_and_its_libraries(install, plan, model):
    mode = Flag(name="acme_mode", help="", choices=("plain", "fast", "none"), default="plain")
    fast = attention_offer(when={"acme_mode": "fast"}, requires=[Library("acme-kernels", ">=2")])
    install(acme=plugin(attention(offers=[attention_offer(when={"acme_mode": "plain"}), fast], flags=[mode])))
    folder, pin = model(SMALL), "--attention-backend acme"
    assert plan(folder, pin).backends("attention") == {"acme"}
    assert {"drop --acme-mode", "install acme-kernels==2"} <= set(plan(folder, pin, "--acme-mode fast").fixes)
    installed = "--assume acme-kernels==2.5"
    assert plan(folder, pin, installed, "--acme-mode fast").json["libraries"]["acme-kernels"] == "2.5"
    assert "acme-kernels" not in plan(folder, pin, installed).json["libraries"]
    assert "--acme-mode none, which offers nothing" in plan(folder, pin, "--acme-mode none").refusal


def test_a_plugin_whose_offer_names_a_flag_it_does_not_declare_is_skipped(install, plan, model):
    install(acme=plugin(attention(offers=[attention_offer(when={"other": "x"})])))
    assert "depends on --other, which is not its flag" in plan(model(SMALL)).notes
