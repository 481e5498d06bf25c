"""`--enable-deterministic-inference`: a request's tokens and logprobs have the same bits, however it is run."""

import pytest
import torch

from core import Engine, SamplingParams
from core.engine.sampling.logprobs import PendingLogprobs
from core.testing.models import assert_matches, generate, greedy, plan_for, random_prompt, write_checkpoint
from core.testing.threads import ThreadGroup

MODE = {"enable_deterministic_inference": True}
SMALL = {"device": "cpu", "page_size": 4, "chunked_prefill_size": 24, "skip_tokenizer_init": True}
PROMPT = random_prompt(27)
SEEDED = SamplingParams(max_tokens=10, ignore_eos=True, seed=7, top_p=0.9, frequency_penalty=0.3, logprobs=3)
OTHER_FAMILIES = ["mixtral", "granite-moe", "deepseek-v3", "gemma3", "gemma4", "glm-4.5", "gpt-oss", "minimax-m2"]
OTHER_FAMILIES += ["muse-glimmer", "qwen3.5-moe", "qwen3-vl", "nemotron-3-super"]

pytestmark = pytest.mark.usefixtures("quick_probes")


def answers(engine, prompt=PROMPT, other_lengths=((5,), (17, 1, 9))):
    """Return the different logprobs that one request gets: alone, after a prefix hit, and in batches that chunk it."""
    outputs = [engine.generate([prompt], SEEDED)[0] for _ in range(2)]
    assert outputs[1].cached_tokens or engine.plan.kv.state
    for lengths in other_lengths:
        engine.flush_cache()
        params = [greedy(2 + 3 * index, logprobs=7) for index in range(len(lengths))]
        outputs.append(engine.generate([*map(random_prompt, lengths), prompt], [*params, SEEDED])[-1])
    engine.flush_cache()
    scoring = greedy(1, logprobs=3, prompt_logprobs_from=len(prompt))
    (prefilled,) = engine.generate([prompt + outputs[0].token_ids], scoring)
    return {repr(each.logprobs) for each in outputs} | {repr(prefilled.prompt_logprobs)}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3-moe-mixed", "float32"),
        ("qwen3", "bfloat16"),
        ("qwen3.5", "float32"),
        *(pytest.param(each, "float32", marks=pytest.mark.slow) for each in OTHER_FAMILIES),
    ],
)
def test_a_request_has_one_answer_and_it_is_right(tiny, family, dtype):
    folder, model = tiny(family)
    engine = Engine(folder, dtype=dtype, max_total_tokens=512, **SMALL, **MODE)
    assert len(answers(engine)) == 1
    if dtype == "float32":
        assert_matches(model, PROMPT, engine.generate([PROMPT], greedy(3))[0])


def test_without_the_flag_the_answers_differ(tiny):
    assert len(answers(Engine(tiny("qwen3-moe-mixed")[0], max_total_tokens=512, **SMALL))) > 1


def test_preemption_and_speculation_change_no_bit(tiny):
    folder, prompts = tiny("qwen3")[0], [random_prompt(6) * 5, random_prompt(6), random_prompt(7)]
    params = [greedy(12, logit_bias={prompts[0][0]: 100.0}), SEEDED, SEEDED]  # The first repeats itself.
    crowded = Engine(folder, max_total_tokens=64, **SMALL, **MODE)
    expected = [crowded.generate([prompt], own)[0].logprobs for prompt, own in zip(prompts, params, strict=True)]
    crowded.flush_cache()
    preempted = crowded.generate(prompts, params)
    drafting = Engine(folder, max_total_tokens=512, speculative_algorithm="NGRAM", **SMALL, **MODE)
    drafted = drafting.generate(prompts, params)
    assert any(each.preemptions for each in preempted) and drafted[0].accepted_draft_tokens
    assert [each.logprobs for each in preempted] == [each.logprobs for each in drafted] == expected


@pytest.mark.parametrize("flags", [{}, pytest.param({"attn_dp_size": 4, "ep_size": 2}, marks=pytest.mark.slow)])
def test_four_ranks_whose_library_sums_each_token_in_another_order(tiny, monkeypatch, flags):
    def as_a_ring(group, x):
        terms = group.exchange("all_reduce", x)
        return torch.stack([sum(terms[:, token].roll(token, 0)) for token in range(len(x))])

    monkeypatch.setattr(ThreadGroup, "all_reduce", lambda group, x: x.copy_(as_a_ring(group, x)))
    monkeypatch.setattr(ThreadGroup, "reduce_scatter", lambda own, x: as_a_ring(own, x).chunk(own.size)[own.rank])
    (folder, model), prompt = tiny("qwen3-moe"), random_prompt(5)
    plan = plan_for(folder, tp_size=4, disable_radix_cache=True, **flags, **MODE)
    first, _, second = generate(plan, [prompt, random_prompt(2), prompt], greedy(2))
    assert first.logprobs == second.logprobs
    assert_matches(model, prompt, first)


def test_tied_top_logprobs_are_in_the_order_of_their_tokens():
    logits = torch.randint(3, (4, 1001), generator=torch.Generator().manual_seed(0)).bfloat16()
    for count in (2, 40):
        entries = PendingLogprobs.start(logits, torch.zeros(4), [count] * 4, batch_invariant=True)
        assert torch.equal(entries.top_tokens, logits.sort(descending=True, stable=True).indices[:, :count])
        torch.testing.assert_close(entries.values, logits.float().log_softmax(-1)[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["qwen3", "qwen3-moe"])
def test_one_answer_on_a_gpu(case, tmp_path):
    sizes = {"hidden_size": 512, "head_dim": 128, "vocab_size": 2051, "max_position_embeddings": 2048}
    write_checkpoint(tmp_path, case, **sizes)
    flags = {"chunked_prefill_size": 512, "max_total_tokens": 8192, "max_running_requests": 40}
    engine = Engine(tmp_path, dtype="bfloat16", **flags, **MODE)
    assert engine.plan.graph_batch_sizes
    assert len(answers(engine, random_prompt(1020), [(5,), (300, 1, 77), range(1, 40)])) == 1
