"""Where the planner cuts a model into pipeline stages, what it counts in each, and what it refuses."""

import dataclasses
import random
from itertools import combinations, pairwise

import pytest

from core.models.llama.description import FAMILY as LLAMA
from core.planning.solve.sizing.stages import balanced
from tests.planning.support import DEEPSEEK, DENSE, FP8, GLM_5, plugin

R1 = DEEPSEEK | FP8 | {"num_hidden_layers": 61}
SHARING = DEEPSEEK | GLM_5 | FP8 | {"num_hidden_layers": 8, "indexer_types": (["full"] + ["shared"] * 3) * 2}


def test_no_other_cuts_make_the_largest_run_smaller():
    rng = random.Random(0)
    for _ in range(100):
        sizes, count = rng.choices(range(1, 30), k=7), rng.randint(1, 7)
        every = [(0, *cuts, 7) for cuts in combinations(range(1, 7), count - 1)]
        largest = {bounds: max(sum(sizes[a:b]) for a, b in pairwise(bounds)) for bounds in every}
        assert largest[balanced(sizes, count)] == min(largest.values())


def test_stages_hold_the_model_once_and_the_plan_shows_the_fullest(plan, model):
    whole, staged = (plan(model(DENSE), "--gpu h100", flags).json for flags in ("", "--pp 4"))
    stages, final_norm = staged["stages"], 2 * 4096
    # The embedding and the LM head each weigh as much as three layers.
    assert [last - first + 1 for first, last in (each["layers"] for each in stages)] in (
        [7, 11, 11, 7],
        [7, 11, 10, 8],
        [8, 10, 11, 7],
        [8, 10, 10, 8],
    )
    assert sum(each["weights"] for each in stages) == whole["memory"]["weights"] + 3 * final_norm
    assert sum(each["kv"] for each in stages) == staged["kv"]["tokens"] * whole["kv"]["bytes_per_token"]
    used = [sum(each[part] for part in ("weights", "kv", "state", "reserve")) for each in stages]
    memory = staged["memory"]
    assert sum(memory[part] for part in ("weights", "kv", "state", "reserve")) == max(used)
    assert 0.999 * memory["total"] < max(used) <= memory["total"]
    assert staged["decode_floor"] == whole["decode_floor"], "a token passes through every stage in turn"


def test_a_stage_that_does_not_fit_is_named_and_more_stages_are_offered(plan, model):
    report = plan(model(R1), "--gpu h100 --tp 2 --pp 4")
    assert "in pipeline stage" in report.refusal and "does not fit in memory" in report.refusal
    assert "use --pp-size 8 --nnodes 2" in report.fixes


def test_layers_that_share_an_indexer_stay_in_one_stage(plan, model):
    stages = plan(model(SHARING), "--gpu b200 --pp 2").json["stages"]
    assert [each["layers"] for each in stages] == [[0, 3], [4, 7]]


@pytest.mark.parametrize(
    ("config", "flags", "cause", "fix"),
    [
        (SHARING, "--pp 4", "at most 2 stages, because layers that share an indexer", "use --pp-size 2"),
        (DENSE, "--pp 37", "36 layers make at most 36 stages", "use --pp-size 36"),
        (
            DENSE,
            "--pp 2 --speculative-algorithm NGRAM",
            "speculative decoding does not",
            "drop --speculative-algorithm",
        ),
        (DENSE, "--pp 2 --tp 2 --nnodes 3", "4 ranks, which do not divide into 3 nodes", "use --pp-size 3"),
        (DENSE, "--pp 2 --gpu-id-step 0", "which NCCL does not allow", "--dist-backend gloo"),
        (DENSE, "--pp 2 --disaggregation-mode prefill", "cannot have pipeline stages", "use --tp-size 2 --pp-size 1"),
        (DENSE, "--pp 2 --is-embedding", "--pp-size is not supported for embeddings", "drop --pp-size"),
    ],
)
def test_stages_that_cannot_work_are_refused_by_name(plan, model, config, flags, cause, fix):
    report = plan(model(config), "--gpu b200", flags)
    assert cause in report.refusal
    assert any(fix in each for each in report.fixes), report.fixes


def test_a_family_that_does_not_declare_stages_is_refused_them(plan, model, install):
    def describe(config, on_disk):
        return LLAMA.describe(type(config)(dict(config.values) | {"architectures": DENSE["architectures"]}), on_disk)

    install(
        acme=plugin(dataclasses.replace(LLAMA, name="acme", architectures=["Acme"], describe=describe, pipelined=False))
    )
    report = plan(model(DENSE | {"architectures": ["Acme"]}), "--gpu h100 --pp 2")
    assert "does not declare that it builds one stage's layers" in report.refusal
    assert "use --tp-size 2 --pp-size 1" in report.fixes


def test_over_gloo_only_a_stage_of_one_rank_has_graphs(plan, model):
    alone, sharded = (plan(model(DENSE), "--gpu h200 --pp 2 --dist-backend gloo --tp", n).json for n in (1, 2))
    assert alone["graph_batch_sizes"] and alone["prefill_graphs"] and not alone["overlap"]
    assert not sharded["graph_batch_sizes"] and not sharded["prefill_graphs"]
