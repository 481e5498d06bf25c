"""How `--moe-a2a-backend` and its relatives are planned."""

import pytest

from core.api import ANY, DispatchBackend, Flag, Offer
from tests.planning.support import DEEPSEEK, DENSE, MOE, plugin

WIDE = "--gpu h200 --tp 8 --dp 8 --enable-dp-attention"
WITH_MTP = DEEPSEEK | {"num_nextn_predict_layers": 1}


def deepep():
    """Declare a backend like DeepEP's normal mode, which a graph can capture only within a node."""
    sizes = {"device": "sm90", "dtype": "bfloat16", "hidden": ANY, "experts": ANY, "top_k": ANY, "ep_size": ANY}
    offers = [Offer(**sizes, graph="device_lengths"), Offer(**sizes, nodes={2, 4})]
    flags = [Flag(name="deepep_mode", help="which kernels", default="auto")]
    return plugin(DispatchBackend(name="deepep", priority=50, offers=offers, factory="nowhere:Buffer", flags=flags))


def test_every_rank_gets_whole_experts_and_the_graphs_stay(plan, model):
    report = plan(model(MOE), WIDE, "--moe-a2a-backend torch")
    assert report.backends("dispatch") == {"torch"} and report.json["graph_batch_sizes"]
    assert report.json["layout"]["ep"] == 8 and "--ep-size is taken as 8" in report.notes
    assert "taken as" not in plan(model(MOE), WIDE, "--moe-a2a-backend torch --ep 8").notes


@pytest.mark.parametrize("flags", ["", "--moe-a2a-backend none", "--moe-a2a-backend None --deepep-mode normal"])
def test_it_is_off_by_default(plan, model, flags):
    report = plan(model(MOE), WIDE, flags)
    assert not report.backends("dispatch") and report.json["layout"]["ep"] == 1


@pytest.mark.parametrize(("config", "flags"), [(DENSE, WIDE), (MOE, "--gpu h200")])
@pytest.mark.parametrize("name", ["torch", "deepep"])
def test_without_experts_on_several_ranks_the_flag_is_a_note(plan, model, config, flags, name):
    report = plan(model(config), flags, f"--moe-a2a-backend {name}")
    assert not report.backends("dispatch") and report.json["layout"]["ep"] == 1
    assert f"--moe-a2a-backend {name} has no effect: it applies only to experts on several ranks" in report.notes


@pytest.mark.parametrize("name", ["deepep", "megamoe"])
def test_an_absent_backend_is_refused_with_a_fix_that_names_torch(plan, model, name):
    report = plan(model(MOE), WIDE, f"--moe-a2a-backend {name} --deepep-mode auto --enable-two-batch-overlap")
    assert f"--moe-a2a-backend {name}: no installed plugin provides this backend; installed are torch" == report.refusal
    assert report.fixes == ["use --moe-a2a-backend torch", "drop --moe-a2a-backend"]
    assert all(f"{each} has no effect" in report.notes for each in ("--deepep-mode", "--enable-two-batch-overlap"))


def test_another_ep_size_is_refused(plan, model):
    report = plan(model(MOE), WIDE, "--moe-a2a-backend torch --ep 2")
    assert "must equal --tp-size" in report.refusal and report.fixes == ["use --ep-size 8", "drop --moe-a2a-backend"]


def test_experts_that_do_not_divide_are_refused(plan, model):
    report = plan(model(MOE | {"num_experts": 60}), WIDE, "--moe-a2a-backend torch")
    assert "60 experts do not divide into 8 groups" in report.refusal and "drop --moe-a2a-backend" in report.fixes


def test_a_kernel_that_routes_its_own_tokens_is_passed_over_or_refused(plan, model):
    line = model(MOE), "--gpu b200 --tp 4 --ep 4"
    assert plan(*line).backends("moe") == {"flashinfer_trtllm"}
    line = *line, "--moe-a2a-backend torch"
    assert plan(*line).backends("moe") == {"flashinfer_trtllm_routed"}
    pinned = plan(*line, "--moe-runner-backend flashinfer_trtllm")
    assert "cannot run on tokens that are already routed" in pinned.refusal
    assert pinned.fixes == ["drop --moe-runner-backend", "drop --moe-a2a-backend"]


@pytest.mark.parametrize(
    ("target", "draft", "roles"),
    [("torch", "auto", ["target", "draft"]), ("torch", "none", ["target"]), ("none", "torch", ["draft"])],
)
def test_the_draft_follows_the_target_unless_told_otherwise(plan, model, target, draft, roles):
    backends = f"--moe-a2a-backend {target} --speculative-moe-a2a-backend {draft}"
    report = plan(model(WITH_MTP), WIDE, "--speculative-algorithm NEXTN", backends)
    assert [role for role in ("target", "draft") if report.backends("dispatch", role=role)] == roles


def test_a_plugin_can_be_deepep_and_take_its_flags(plan, model, install):
    install(acme=deepep())
    line = model(MOE), "--gpu h200 --tp 32 --attn-dp-size 32 --deepep-mode normal"
    together, apart = (plan(*line, f"--nnodes {nodes} --moe-a2a-backend auto") for nodes in (1, 4))
    assert together.backends("dispatch") == apart.backends("dispatch") == {"deepep"}
    assert together.json["graph_batch_sizes"] and "cannot capture dispatch:deepep" in apart.notes
    assert "--deepep-mode" not in together.notes and together.json["options"] == {"deepep_mode": "normal"}
    assert plan(*line, "--nnodes 8 --moe-a2a-backend deepep").fixes[0] == "use --moe-a2a-backend torch"


def test_deterministic_inference_is_refused_since_the_order_of_a_sum_depends_on_the_step(plan, model):
    report = plan(model(MOE), WIDE, "--moe-a2a-backend torch --enable-deterministic-inference")
    assert "pins torch, which cannot run in deterministic mode" in report.refusal
    assert sorted(report.fixes) == ["drop --enable-deterministic-inference", "drop --moe-a2a-backend"]
