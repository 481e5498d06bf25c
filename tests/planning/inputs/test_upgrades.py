"""What a later core adds must not disturb the plugins, command lines and saved plans of an earlier one."""

import json
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from msgspec.structs import fields

from core.api import (
    ANY,
    API_VERSION,
    AttentionNeed,
    Flag,
    KVLayout,
    LinearNeed,
    MoEBackend,
    MoENeed,
    Offer,
    QuantBackend,
    RecurrentNeed,
    SpeculativeNeed,
    TensorSpec,
    WeightFormat,
)
from core.cli.backends import commands as backend_commands
from core.planning import settings
from core.planning.explain import planner
from core.planning.inputs.plugins import api_versions
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION, GROUP, collect
from core.planning.inputs.plugins.released import FIRST_NAMES
from tests.planning.support import DENSE, FP8, attention, attention_offer, plugin

ACME = DENSE | {"quantization_config": {"quant_method": "acme"}}


def weight_format(name):
    return WeightFormat(
        name=name,
        match=lambda quantization, module: quantization.get("quant_method") == "acme" and ".mlp." in module,
        tensors=[TensorSpec("weight", "int8")],
        dequantize="nowhere:dequantize",
    )


def linear(name, formats, priority=1000):
    offer = Offer(device=ANY, dtype=ANY, weight_format=formats, rows=ANY, columns=ANY)
    return QuantBackend(name=name, priority=priority, offers=[offer], factory="nowhere:kernel")


def choice(name, **others):
    return Flag(name=name, help="a plugin's", choices=["a", "b"], default="a", **others)


@pytest.fixture
def upgrade(monkeypatch):
    """`upgrade(*added, name=plugin)` is a core that has gained these declarations, beside these plugins."""
    built_in = [(CORE_DISTRIBUTION, each) for each in entry_points(group=GROUP) if each.dist.name == CORE_DISTRIBUTION]

    def install(*added, **plugins):
        registry = collect([*built_in, (CORE_DISTRIBUTION, plugin(*added)), *plugins.items()])
        monkeypatch.setattr("core.cli.main.discover", lambda: registry)
        assert not registry.failures
        return registry

    return install


@pytest.fixture
def add_setting(monkeypatch):
    """`add_setting(name)` gives core a flag that the first release lacked, as far as parsing is concerned."""
    infos = settings.setting_infos()
    return lambda name: (
        monkeypatch.setitem(infos, name, infos["revision"])
        or monkeypatch.setattr(settings.Settings, name, None, raising=False)
    )


@pytest.mark.parametrize(("version", "loads"), [(0, False), (1, True), (2, True), (3, False), ("1", False)])
def test_a_core_runs_plugins_of_its_own_and_earlier_api_versions(monkeypatch, version, loads):
    monkeypatch.setattr(api_versions, "API_VERSION", 2)
    (acme := plugin(attention())).CORE_API_VERSION = version
    registry = collect([("acme", acme)])
    assert bool(registry.backends) == loads
    assert loads or "has version 2 and accepts versions from 1" in registry.failures[0]


def test_any_means_the_values_of_the_plugins_api_version(monkeypatch):
    monkeypatch.setattr(api_versions, "API_VERSION", 2)
    monkeypatch.setitem(api_versions.VALUES_ADDED_IN, 2, {"routing": {"hashed"}, "activation": {"gelu"}})
    sizes = dict.fromkeys(["hidden", "intermediate", "experts", "top_k"], 8)
    need = {"device": "sm130", "dtype": "bfloat16", "weight_format": "later", "routing": "softmax", **sizes}
    offer = Offer(activation=ANY, **dict.fromkeys(need, ANY))
    acme = plugin(MoEBackend(name="acme", priority=0, offers=[offer], factory="nowhere:kernel"))

    def objections(version, **changes):
        acme.CORE_API_VERSION = version
        (installed,) = collect([("acme", acme)]).backends
        return list(map(str, installed.backend.offers[0].objections(MoENeed(**need | changes))))

    assert objections(1) == objections(2, routing="hashed", activation="gelu") == []
    assert objections(1, routing="hashed", activation="gelu") == [
        "routing hashed (it takes softmax, sigmoid_biased, softmax_renormalized)",
        "activation gelu (it takes silu)",
    ]


def test_every_value_of_a_literal_trait_belongs_to_an_api_version():
    assert max(api_versions.VALUES_ADDED_IN) <= API_VERSION
    for need in (LinearNeed, MoENeed, AttentionNeed, RecurrentNeed, SpeculativeNeed):
        for field in (each for each in fields(need) if get_origin(each.type) is Literal):
            listed = {
                value
                for added in api_versions.VALUES_ADDED_IN.values()
                for value in added.get(f"{need.KIND}:{field.name}", added.get(field.name, ()))
            }
            assert listed == set(get_args(field.type)), field.name


def test_every_plugin_in_this_repository_is_known_as_the_projects_own():
    folders = (Path(__file__).parents[3] / "plugins").glob("*/pyproject.toml")
    assert {CORE_DISTRIBUTION, *(f"core-{each.parent.name.replace('_', '-')}" for each in folders)} == set(FIRST_NAMES)


def test_a_newer_backend_yields_its_name_to_a_plugin(upgrade, core, plan, model):
    upgrade(attention("fa3", priority=2000), acme=plugin(attention("fa3")))
    report = plan(model(DENSE), "--gpu h100")
    assert {each["plugin"] for each in report.json["bindings"] if each["kind"] == "attention"} == {"acme"}
    note = "core-serve yields the attention backend name 'fa3' to the plugin acme, so its fa3 is left out"
    assert note in report.notes and note in core("plugins --gpu h100")[1]


def test_a_newer_alias_yields_and_its_backend_stays(upgrade):
    newer = attention("newer", aliases=["fa3", "spare"], flags=[choice("newer_tiles", aliases=["tiles"])])
    registry = upgrade(newer, acme=plugin(attention("fa3", flags=[choice("tiles")])))
    assert [registry.find("attention", name).plugin for name in ("fa3", "spare")] == ["acme", CORE_DISTRIBUTION]
    assert registry.flags["newer_tiles"].aliases == [] and len(registry.yielded) == 2


@pytest.mark.parametrize("outsider", ["acme", "zenith"])
def test_a_shipped_plugins_newer_name_yields_whichever_loads_first(outsider):
    plugins = {"core-attn-nsa": plugin(attention("nsa"), attention("fa3")), outsider: plugin(attention("fa3"))}
    registry = collect(sorted(plugins.items()))
    assert {each.id: each.plugin for each in registry.backends} == {
        "attention:fa3": outsider,
        "attention:nsa": "core-attn-nsa",
    }


def test_a_newer_format_yields_and_cores_kernels_do_not_read_the_plugins(upgrade, plan, model):
    added = weight_format("mxfp4"), linear("newer", {"mxfp4", "unquantized"}), linear("only", "mxfp4")
    upgrade(*added)
    assert plan(model(ACME), "--gpu h100").backends("quant", weight_format="mxfp4") == {"newer"}
    registry = upgrade(*added, acme=plugin(theirs := weight_format("mxfp4"), linear("acme", "mxfp4", priority=1)))
    report = plan(model(ACME), "--gpu h100")
    assert registry.formats["mxfp4"] is theirs and "yields the weight format name 'mxfp4'" in report.notes
    assert report.backends("quant", weight_format="mxfp4") == {"acme"}
    assert report.backends("quant", weight_format="unquantized") == {"newer"}


def test_a_newer_layout_yields_and_cores_kernels_do_not_read_the_plugins(upgrade):
    ours = KVLayout(name="wide", variants={"gqa"}, bytes_per_token=len, factory="nowhere:ours")
    reader = attention("newer", offers=[attention_offer(kv_layout="wide")])
    registry = upgrade(ours, reader, acme=plugin(replace(ours, factory="nowhere:theirs")))
    assert registry.layouts["wide"].factory == "nowhere:theirs" and not registry.find("attention", "newer")


def test_a_newer_flag_of_cores_yields_to_a_plugin(add_setting, upgrade, core, plan, model):
    add_setting("tiles")
    upgrade(acme=plugin(attention(flags=[choice("tiles")])))
    report = plan(model(DENSE), "--gpu h100 --tiles b")
    assert (
        report.json["options"] == {"tiles": "b"} and "core yields the flag --tiles to the plugin acme" in report.notes
    )
    assert plan(model(DENSE), "--gpu h100 --tiles c").fixes == ["drop --tiles"]
    assert "--tiles {a,b}" in (text := core("serve --help")[1]) and "--tiles VALUE" not in text


@pytest.mark.parametrize(
    ("added", "short", "meant"),
    [
        ("mem_fraction_dynamic", "--mem-frac", "--mem-fraction-static needs a value"),
        ("acme_threads", "--acme-t", "--acme-tiles needs a value"),
        ("lora_paths_file", "--lora-pa", "--lora-paths"),
        ("mem_fraction_dynamic", "--mem-fraction-d", "--mem-fraction-dynamic needs a value"),
    ],
)
def test_a_newer_flag_leaves_an_abbreviation_as_it_was(add_setting, upgrade, core, model, added, short, meant):
    add_setting(added)
    upgrade(acme=plugin(attention(flags=[choice("acme_tiles")])))
    assert meant in "".join(core("plan", model(DENSE), "--gpu h100", short)[1:]).replace("--lora-paths-file", "")


def test_a_newer_flag_leaves_an_abbreviation_as_it_was_under_argparse(monkeypatch, core):
    add_names = backend_commands._add_names
    monkeypatch.setattr(
        backend_commands,
        "_add_names",
        lambda parser, *rest: (add_names(parser, *rest), parser.add_argument("--gpu-count")),
    )
    status, output, _ = core("plugins torch --gp=h100 --gpu-c 2")
    assert status == 0 and "Backends on h100" in output


@pytest.fixture
def expect_after(install, core, plan, model, tmp_path, monkeypatch):
    """`expect_after(grow)` saves a plan, then replays it on a core whose record has the bindings `grow(bindings)`."""

    def replay(grow, edit_saved=list):
        install()
        arguments = model(DENSE | FP8), "--gpu h100"
        saved = plan(*arguments).json
        (path := tmp_path / "plan.json").write_text(json.dumps(saved | {"bindings": edit_saved(saved["bindings"])}))
        record_of = planner.record_of
        monkeypatch.setattr(
            planner, "record_of", lambda *given: (now := record_of(*given)) | {"bindings": grow(now["bindings"])}
        )
        return plan(*arguments, "--expect", path)

    return replay


def with_norms(backend):
    return lambda bindings: [*bindings, {"role": "target", "kind": "norm", "backend": backend, "layers": [0, 1]}]


def test_a_kind_that_is_newer_than_the_saved_plan_is_a_note(expect_after):
    report = expect_after(with_norms("fused"))
    assert report.status == 0 and "target layers 0-1, norm: none -> fused" in report.notes


def test_a_newer_kind_is_enforced_once_a_plan_has_saved_it(expect_after):
    assert "has eager, but this plan has fused" in expect_after(with_norms("fused"), with_norms("eager")).refusal


def test_a_released_kind_that_the_saved_plan_lacks_is_refused(expect_after):
    assert "quant (fp8_block)" in expect_after(list, lambda saved: [b for b in saved if b["kind"] != "quant"]).refusal


@pytest.mark.parametrize(("above", "status"), [({}, 0), ({"backend": "cutlass"}, 3)])
def test_a_site_that_is_split_by_token_count_holds_only_if_its_backend_keeps_all_of_it(expect_after, above, status):
    def split(bindings):
        return [each | part for each in bindings for part in ({"tokens": [1, 16]}, {"tokens": [17, 8192], **above})]

    assert expect_after(split).status == status


def test_two_formats_that_match_are_noted_and_quantization_chooses(install, plan, model):
    first, second = weight_format("acme_a"), replace(weight_format("acme_b"), spellings={"acme_fast"})
    install(acme=plugin(first, second, linear("acme", ANY)))
    for flags, taken, other in [
        ("", "acme_a", "acme_b"),
        ("--quantization acme_b", "acme_b", "acme_a"),
        ("--quantization acme_fast", "acme_b", "acme_a"),
    ]:
        report = plan(model(ACME), "--gpu h100", flags)
        assert {each["weight_format"] for each in report.json["bindings"]} == {None, "unquantized", taken}
        assert f"both match the checkpoint; {taken} is used, and --quantization {other} would" in report.notes
    assert "both match" not in plan(model(DENSE | FP8), "--gpu h100").notes


def test_a_newer_format_does_not_displace_a_plugins_that_matches_too(upgrade, plan, model):
    upgrade(weight_format("early"), acme=plugin(weight_format("late"), linear("acme", ANY)))
    assert "late is used, and --quantization early" in plan(model(ACME), "--gpu h100").notes
