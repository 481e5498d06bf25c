"""Model families and draft families, as plugins declare them."""

import dataclasses

import pytest
from msgspec.structs import replace

from core.api import ANY, Offer, SpeculativeBackend, hookimpl
from core.api.models import CheckpointError, Config, DraftFamily, ModelFamily, Sites
from core.planning.inputs.model.families import describe_model
from core.planning.inputs.plugins.registry import collect, discover
from tests.planning.support import DEEPSEEK, DENSE, plugin, write_model

LLAMA = discover().families["llama"]
ACME = DENSE | {"architectures": ["AcmeForCausalLM"]}


def family(name="acme", architectures=("AcmeForCausalLM",), describe=LLAMA.describe, **fields):
    return ModelFamily(name=name, architectures=architectures, describe=describe, **fields)


def describe_draft(config, on_disk, target):
    return replace(LLAMA.describe(config, on_disk), draft_kind="block")


DRAFT = DraftFamily(
    name="block", architectures=["AcmeForCausalLM"], kinds={"block": "a block draft"}, describe=describe_draft
)


def with_worker(*declarations, draft_kind="block"):
    sizes = dict.fromkeys(["device", "dtype", "steps", "draft_tokens", "overlap"], ANY)
    offer = Offer(algorithm="BLOCK", draft_kind=draft_kind, graph="device_lengths", **sizes)
    worker = SpeculativeBackend(name="block", priority=0, offers=[offer], factory="nowhere:worker")
    (acme := plugin(*declarations)).core_speculative_workers = hookimpl(lambda: [worker])
    return acme


def test_a_plugins_family_is_planned_like_a_built_in_one(install, core, plan, model):
    install()
    assert "AcmeForCausalLM is not supported" in plan(model(ACME), "--gpu h100").refusal
    install(acme=plugin(family()))
    assert plan(model(ACME), "--gpu h100 --tp 2 --quantization fp8").backends("attention") == {"triton"}
    assert "acme, bert, " in core("plugins --gpu h100")[1]


def test_a_built_in_family_yields_one_architecture_and_keeps_the_others(install, plan, model):
    def halved(config, on_disk):
        return replace(LLAMA.describe(config, on_disk), max_context=20480)

    install(acme=plugin(family(architectures=["Qwen3ForCausalLM"], describe=halved)))
    taken, kept = (
        plan(model(DENSE | {"architectures": [name]}), "--gpu h100")
        for name in ("Qwen3ForCausalLM", "LlamaForCausalLM")
    )
    assert (taken.json["context_length"], kept.json["context_length"]) == (20480, 40960)
    assert "core-serve yields the architecture name 'Qwen3ForCausalLM' to the plugin acme" in taken.notes


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (family("second", "OtherForCausalLM"), "architectures of second is 'OtherForCausalLM', not a list"),
        (family("second", []), "not one or more names"),
        (family("second", ["Other"], "acme:describe"), "describe of second is 'acme:describe', not a function"),
        (family("second", ["Other"], tiny_configs={"small": {}}), "tiny config 'small' of second is not a dict with"),
        (family("second"), "the architecture name 'AcmeForCausalLM' is taken by first"),
        (dataclasses.replace(DRAFT, kinds={"none": ""}), "the kinds of block must be"),
    ],
)
def test_a_malformed_or_clashing_family_skips_its_plugin(declaration, cause):
    registry = collect([("first", plugin(family())), ("second", plugin(declaration))])
    assert list(registry.families) == ["acme"] and not registry.drafts
    assert cause in registry.failures[0]


@pytest.mark.parametrize(
    ("describe", "cause"),
    [
        (lambda config, on_disk: config.values["width"], "KeyError: 'width'"),
        (lambda config, on_disk: None, "describe returned NoneType"),
        (lambda config, on_disk: Sites(config).describe(on_disk, "acme:build", 8), "it has no attention site"),
        (lambda config, on_disk: describe_draft(config, on_disk, None), "its draft_kind is 'block', not 'none'"),
    ],
)
def test_a_bug_in_a_description_is_a_refusal_that_names_the_family(install, plan, model, describe, cause):
    install(acme=plugin(family(describe=describe)))
    refusal = plan(model(ACME), "--gpu h100").refusal
    assert "the family acme failed to describe this model" in refusal and cause in refusal


def test_a_plugin_adds_a_kind_of_draft(install, plan, model):
    flags, draft = "--gpu h200 --speculative-algorithm BLOCK", model(ACME | {"num_hidden_layers": 1})
    install(acme=with_worker(DRAFT))
    assert "BLOCK needs a block draft; name a draft with" in plan(model(DENSE), flags).refusal
    report = plan(model(DENSE), flags, "--speculative-draft-model-path", draft)
    assert report.json["speculation"]["draft_kind"] == "block" and report.backends("attention", role="draft")

    install(acme=with_worker())
    assert "needs a kind of draft that no installed plugin declares" in plan(model(DENSE), flags).refusal


def test_a_worker_that_offers_any_draft_is_not_given_a_kind_that_it_cannot_know(install, plan, model):
    install(acme=with_worker(DRAFT, draft_kind=ANY))
    draft = "--speculative-draft-model-path", model(ACME)
    report = plan(model(DENSE), "--gpu h200 --speculative-algorithm BLOCK", *draft)
    assert report.json["speculation"]["draft_kind"] == "none"


def test_a_plugin_adds_a_draft_inside_a_built_in_familys_checkpoint(install, plan, model):
    def prefix(config):
        return "block." if config.get("has_block", bool) else None

    install(acme=with_worker(dataclasses.replace(DRAFT, architectures=["Qwen3ForCausalLM"], prefix_in_target=prefix)))
    flags = "--gpu h200 --speculative-algorithm BLOCK"
    assert plan(model(DENSE | {"has_block": True}), flags).json["speculation"]["draft_kind"] == "block"
    for config in (DENSE, DEEPSEEK | {"has_block": True}):
        assert "BLOCK needs a block draft" in plan(model(config), flags).refusal


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("KimiK3ForConditionalGeneration", "Kimi-K3"), ("DeepseekV41ForCausalLM", "DeepSeek-V4.1")],
)
def test_a_model_that_is_left_out_is_refused_by_name_unless_a_plugin_serves_it(
    architecture, name, model, plan, install
):
    folder = model(DENSE | {"architectures": [architecture]})
    assert f"{name} is not supported" in plan(folder, "--gpu h100").refusal
    install(acme=plugin(family(architectures=[architecture])))
    assert plan(folder, "--gpu h100").status == 0


def test_dspark_is_refused_by_name_as_an_algorithm_and_as_a_draft(model, plan, tmp_path):
    draft = write_model(tmp_path / "draft", DENSE | {"architectures": ["Qwen3DSparkModel"]})
    for flags in (["DSPARK"], ["EAGLE3 --speculative-draft-model-path", draft]):
        assert "DSpark is not supported" in plan(model(DENSE), "--gpu h100 --speculative-algorithm", *flags).refusal


def test_a_model_whose_plugin_is_absent_is_told_how_to_install_it():
    with pytest.raises(CheckpointError, match="install core-deepseek-v4 with"):
        describe_model(
            Config({"architectures": ["DeepseekV4ForCausalLM"]}), (), dataclasses.replace(discover(), families={})
        )
