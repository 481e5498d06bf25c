"""All-to-all expert parallelism gives transformers' output, in every layout and for every sort of MoE layer."""

import pytest
import torch
from msgspec.structs import replace

from core.backends.torch.dispatch import TorchDispatcher
from core.engine.worker.startup.build import build_context, kernel_context
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing import drafts
from core.testing.models import assert_matches, greedy, random_prompt, ranks
from core.text.frontend import Frontend, Prompt, TextSettings
from tests.planning.support import MOE, write_model
from tests.support.hybrid import write_hybrid
from tests.support.hybrid_mtp import write_pair
from tests.support.stacks import as_on_a_gpu

pytestmark = pytest.mark.usefixtures("quick_probes")

LAYOUTS = {
    "tp": {"tp_size": 2},
    "dp-attention": {"tp_size": 2, "attn_dp_size": 2},
    "both": {"tp_size": 4, "attn_dp_size": 2},
}
MODELS = {"gqa": "qwen3-moe", "mla": "deepseek-v3", "hybrid": "qwen3.5-moe"}
PROMPTS = [random_prompt(length) for length in (41, 1, 18)]


def matrix(*quick):
    """Every model in every layout. All but the `quick` combinations are slow."""
    cases = [(model, layout) for model in MODELS for layout in LAYOUTS]
    marked = [pytest.param(*each, marks=[pytest.mark.slow] * (each not in quick)) for each in cases]
    return pytest.mark.parametrize(("model", "layout"), marked)


def dispatching(folder, **flags):
    """Plan with so few requests that prompts have exact shapes, and decoding fixed ones."""
    plan = ranks.plan_for(folder, **{"moe_a2a_backend": "torch", "max_running_requests": 4} | flags)
    assert any(each.kind == "dispatch" for each in plan.bindings) and plan.layout.ep == plan.layout.tp
    return plan


def check(plan, oracle, prompts=PROMPTS, tokens=4, **params):
    outputs = ranks.generate(plan, prompts, greedy(tokens, **params))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)
    return outputs


@matrix(("gqa", "both"), ("mla", "tp"), ("hybrid", "dp-attention"))
def test_prefix_hits_and_preemption(model, layout, tiny, tmp_path):
    folder, oracle = (tmp_path, write_hybrid(tmp_path, MODELS[model])) if model == "hybrid" else tiny(MODELS[model])
    groups = LAYOUTS[layout].get("attn_dp_size", 1)
    limits = {"max_running_requests": 2 * groups, "chunked_prefill_size": 64 * groups, "max_total_tokens": 92}
    prompts = [random_prompt(65) + random_prompt(1 + seed, seed) for seed in range(2 * groups + 1)]
    plan = dispatching(folder, page_size=4, **limits, **LAYOUTS[layout])
    outputs = check(replace(plan, overlap=True), oracle, prompts, tokens=16)
    assert any(each.preemptions for each in outputs) and any(each.cached_tokens for each in outputs)


@matrix(("mla", "both"))
def test_speculation_with_a_dispatching_draft_and_perhaps_idle_ranks(model, layout, pair, tmp_path):
    made = write_pair(tmp_path, MODELS[model]) if model == "hybrid" else pair({"gqa": "gqa_mtp", "mla": "mtp"}[model])
    flags, prompts = made.flags | ({} if model == "hybrid" else drafts.TREE), [drafts.prompt(n) for n in (37, 2, 9)]
    plan = dispatching(made.folder, **flags, **LAYOUTS[layout])
    assert {each.role for each in plan.bindings if each.kind == "dispatch"} == {"target", "draft"}
    # A wrong draft would still give the right tokens, but in other steps.
    spread, alone = (check(each, made.target, prompts, 12) for each in (plan, ranks.plan_for(made.folder, **flags)))
    assert [each.decode_steps for each in spread] == [each.decode_steps for each in alone]
    assert any(each.accepted_draft_tokens for each in alone)


@matrix()
def test_speculation_with_prefix_hits_and_preemption(model, layout, pair, tmp_path):
    made = write_pair(tmp_path, MODELS[model]) if model == "hybrid" else pair({"gqa": "gqa_mtp", "mla": "mtp"}[model])
    groups = LAYOUTS[layout].get("attn_dp_size", 1)
    limits = {"max_running_requests": 2 * groups, "chunked_prefill_size": 64 * groups, "max_total_tokens": 112}
    prompts = [drafts.prompt(65) + drafts.prompt(1 + seed, seed) for seed in range(2 * groups + 1)]
    plan = dispatching(made.folder, page_size=4, **made.flags, **drafts.CHAIN, **limits, **LAYOUTS[layout])
    outputs = check(replace(plan, overlap=True), made.target, prompts, tokens=28)
    for count in ("preemptions", "cached_tokens", "accepted_draft_tokens"):
        assert any(getattr(each, count) for each in outputs), count


@pytest.mark.slow
@pytest.mark.parametrize(("target", "draft"), [("torch", "none"), ("none", "torch")])
def test_only_one_of_the_two_models_dispatches(target, draft, pair):
    made, backends = pair("mtp"), {"moe_a2a_backend": target, "speculative_moe_a2a_backend": draft}
    check(dispatching(made.folder, **made.flags, **backends, **LAYOUTS["both"]), made.target, [drafts.prompt(21)], 8)


@pytest.mark.parametrize(
    "family",
    [
        "nemotron-3-super",
        "gemma4-moe",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt-oss", "glm-5.2")),
    ],
)
def test_latent_experts_and_experts_that_the_model_routes(family, tiny):
    folder, oracle = tiny(family)
    check(dispatching(folder, **LAYOUTS["tp"]), oracle, prompt_logprobs_from=0)


@pytest.mark.slow
def test_the_transformers_fallback(tiny):
    folder, oracle = tiny("qwen3-moe")
    check(dispatching(folder, model_impl="transformers", **LAYOUTS["tp"]), oracle)


@pytest.mark.slow
def test_within_each_stage_of_a_pipeline(tiny):
    folder, oracle = tiny("qwen3-moe")
    check(dispatching(folder, pp_size=2, **LAYOUTS["tp"]), oracle)


@pytest.mark.slow
def test_on_the_kernels_of_a_gpu(tiny):
    folder, oracle = tiny("qwen3-moe")
    plan = as_on_a_gpu(dispatching(folder, **LAYOUTS["tp"]))
    factory = "core.backends.triton.gemm.layers:make_moe"
    bindings = tuple(replace(each, factory=factory) if each.kind == "moe" else each for each in plan.bindings)
    check(replace(plan, bindings=bindings), oracle, [random_prompt(11)], tokens=2)


def test_decoding_has_fixed_shapes_and_a_prompt_reaches_only_its_experts(tiny, monkeypatch):
    steps, dispatch = [], TorchDispatcher.dispatch

    def noting(self, x, *routing, fixed):
        dispatched = dispatch(self, x, *routing, fixed=fixed)
        is_held = (dispatched.expert_ids // self.need.local_experts == self.group.rank).any(dim=1)
        steps.append((len(x), fixed, len(dispatched.x) if fixed else bool(is_held.all())))
        return dispatched

    def work(loop, own):
        steps.clear()  # The probes have run.
        own.cpu_group.all_reduce(torch.zeros(1))
        loop.add(Frontend(plan, TextSettings(skip_tokenizer_init=True)).start(Prompt(PROMPTS[0]), greedy(3)).request)
        while not loop.idle:
            loop.step()

    monkeypatch.setattr(TorchDispatcher, "dispatch", noting)
    ranks.on_every_rank(plan := dispatching(tiny("qwen3-moe")[0], tp_size=2), work)
    assert set(steps) == {(21, False, True), (1, True, 2)}


@pytest.mark.parametrize("layout", [{"tp_size": 4}, {"tp_size": 8, "attn_dp_size": 2}], ids=str)
def test_kernels_are_built_for_every_graph_and_for_the_padding(layout, tmp_path):
    flags = {"gpu": "h200", "max_running_requests": 6, "chunked_prefill_size": 1001, "moe_a2a_backend": "torch"}
    settings = make_settings({"model_path": str(write_model(tmp_path, MOE))} | flags | layout, {})
    plan = run_planner(settings, discover(), to_serve=False).plan
    shared = build_context(plan, torch.device("cpu"))
    own = {each.kind: kernel_context(plan, each, shared, shared.choose) for each in plan.bindings}
    assert plan.graph_batch_sizes and own["dispatch"].max_tokens * 4 >= plan.max_step_tokens
    assert own["dispatch"].max_fixed_tokens * 4 >= max((*plan.graph_batch_sizes, *plan.graph_token_counts))
    assert own["moe"].max_tokens == own["dispatch"].max_tokens * plan.layout.tp
