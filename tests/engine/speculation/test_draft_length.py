"""Tests the choice of draft lengths on made-up costs, and that an engine stays right under any sequence of choices."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from core.engine.runner.forward import Forward
from core.engine.speculation.draft_length import DraftLengthChooser
from core.engine.speculation.extension import Draft
from core.engine.step import VerifyCost
from core.engine.worker.startup.build import build
from core.kernel_checks.graphs import Recording
from core.layers.groups import Group
from core.messages import Request, Vocabulary
from core.testing.drafts import CHAIN, TREE, VOCAB, prompt
from core.testing.models import assert_matches, generate, greedy, plan_for
from core.testing.threads import Threads
from core_spec_eagle.worker import EagleWorker
from tests.support import hybrid_mtp

ADAPTIVE = {"speculative_draft_length": "adaptive"}
CRAMPED = {"chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 112, "context_length": 96}


def milliseconds(requests, tokens):
    """A step reads the weights, and then is bound by arithmetic. Each draft token adds a pass of the draft."""
    return max(5, requests * tokens / 20) + 0.5 * (tokens - 1)


def serve(chooser, requests, acceptance, steps=1000, slowdown=1.0, seed=0):
    """Run steps whose draft tokens are each right with a probability. Returns the choices, and the tokens a ms."""
    rng, chosen, gained, spent = np.random.default_rng(seed), [], 0, 0
    for _ in range(steps):
        chosen.append(tokens := chooser.choose(requests))
        counts = 1 + (rng.random((requests, tokens - 1)) < acceptance).cumprod(axis=1).sum(axis=1)
        taken = milliseconds(requests, tokens)
        measured = int(taken * slowdown * rng.uniform(0.97, 1.03) * 1e6)
        chooser.observe(VerifyCost(tokens, requests, requests, measured), counts)
        gained, spent = gained + counts.sum(), spent + taken
    return chosen, gained / spent


def new_chooser(group=None):
    return DraftLengthChooser({4: 256, 2: 512, 1: 512}, (1, 2, 4, 8), True, group or Group())


def test_as_load_and_acceptance_change_it_stays_near_the_best_fixed_length():
    chooser = new_chooser()
    for requests, acceptance, best in [(1, 0.8, 4), (1, 0, 1), (1, 0.8, 4), (200, 0.6, 1), (48, 0.7, 2), (8, 0.8, 4)]:
        chosen, rate = serve(chooser, requests, acceptance)
        ideal = requests * sum(acceptance**n for n in range(best)) / milliseconds(requests, best)
        assert Counter(chosen).most_common(1)[0][0] == best and rate > 0.93 * ideal


def test_a_length_is_never_chosen_for_more_requests_than_it_has_memory_for():
    assert set(serve(new_chooser(), 257, 1.0, steps=600)[0]) == {1, 2}


def test_one_stalled_measurement_does_not_rule_out_the_best_length():
    chooser = new_chooser()
    serve(chooser, 1, 0.8, steps=2, slowdown=1000)
    assert Counter(serve(chooser, 1, 0.8)[0][600:]).most_common(1)[0][0] == 4


def test_ranks_that_measure_differently_choose_alike():
    threads = Threads()
    groups = threads.group(2)
    first, second = threads.run(lambda n: serve(new_chooser(groups[n]), 2, 0.5 * n, 200, 1 + n, seed=n)[0], 2)
    assert first == second and set(first) == {1, 2, 4}


@pytest.fixture
def every_length(monkeypatch):
    """Make each rank follow every length with every other."""

    def choose(self, batch_size):
        self._steps += 1
        return self._lengths[(2, 0, 0, 1, 1, 2, 2, 1, 0)[self._steps % 9]]

    monkeypatch.setattr(DraftLengthChooser, "choose", choose)


@pytest.mark.usefixtures("every_length")
@pytest.mark.parametrize(
    ("name", "shape"), [("ngram", TREE), ("sparse_mtp", CHAIN), ("eagle", TREE), ("hybrid", CHAIN)]
)
def test_output_is_transformers_when_chunked_cached_and_preempted(name, shape, pair, tmp_path, monkeypatch):
    made = hybrid_mtp.write_pair(tmp_path, "qwen3.5") if name == "hybrid" else pair(name)
    shared, forward = [], Forward.__call__
    monkeypatch.setattr(Forward, "__call__", lambda *args: shared.append(len(args[1])) or forward(*args))
    prompts = [prompt(1), prompt(37), prompt(37)[:22] + prompt(3), prompt(9)]
    params = [greedy(30), greedy(24), greedy(24), greedy(24, prompt_logprobs_from=0)]
    outputs = made.engine(**shape, **CRAMPED, **ADAPTIVE).generate(prompts, params)
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(made.target, each, output)
        assert output.accepted_draft_tokens < output.proposed_draft_tokens < output.decode_steps * 8
    assert any(shared) and any(output.accepted_draft_tokens for output in outputs)


@pytest.mark.usefixtures("every_length")
@pytest.mark.parametrize(("name", "shape"), [("mtp", CHAIN), ("eagle3", TREE)])
def test_drafting_resumes_rightly_after_skips_shared_passes_and_a_grammar(name, shape, pair, monkeypatch):
    proposals, compute = [], Draft.logits
    for method in (EagleWorker.propose, EagleWorker.propose_chain):

        def recording(self, requests, *count, original=method):
            proposals.append([requests.lengths.tolist()])
            return original(self, requests, *count)

        monkeypatch.setattr(EagleWorker, method.__name__, recording)
    monkeypatch.setattr(Draft, "logits", lambda *args: proposals[-1].append(compute(*args)) or proposals[-1][-1])
    loop, text = pair(name).engine(**shape, **CRAMPED, **ADAPTIVE)._loop, prompt(8)
    loop.set_vocabulary(Vocabulary([bytes([ord("a") + token]) for token in range(VOCAB)], [0], [0]))
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([bc][b-l][b-l][d-g])+/"}]})
    loop.add(Request(0, list(text), greedy(30, temperature=1, seed=0), 30, [], grammar=grammar))
    for number in itertools.takewhile(lambda _: not loop.idle, itertools.count(1)):
        if number % 5 == 0:  # These end with their prompts, so only the first request ever drafts.
            loop.add(Request(number, prompt(6, number), greedy(1), 1, []))
        text += output.tokens.get(0, []) if (output := loop.step()) else []
    drafted = [each for each in proposals if len(each) > 1]
    assert len(drafted) > 5
    for (length,), logits, *_ in drafted:
        expected = pair(name).draft.next_logits(text[: length + 1])
        torch.testing.assert_close(logits[0, 0], expected, atol=1e-4, rtol=1e-4)


def test_a_request_near_its_limit_decodes_in_every_step_that_skips_its_draft(pair, monkeypatch):
    monkeypatch.setattr(DraftLengthChooser, "choose", lambda self, batch_size: 1)
    made = pair("ngram")
    loop = build(replace(plan_for(made.folder, **made.flags, **ADAPTIVE, speculative_num_steps=15), overlap=True))
    loop.add(Request(0, prompt(3), greedy(12), 12, []))
    outputs = [loop.step() for _ in range(13)]
    assert [len(each.tokens[0]) if each else 0 for each in outputs] == [0] + [1] * 12 and loop.idle


def test_dp_attention_groups_that_share_experts_adapt_together(pair):
    made, prompts = pair("mtp"), [prompt(3), prompt(37), prompt(9)]
    ranks = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True, "chunked_prefill_size": 16}
    outputs = generate(plan_for(made.folder, **made.flags, **ranks, **ADAPTIVE), prompts, greedy(18))
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(made.target, each, output)
    assert outputs[0].proposed_draft_tokens < 3 * outputs[0].decode_steps


class RecordedGraph(Recording):
    def pool(self):
        return "shared"

    def __enter__(self):
        self._kernels = self.of_interpreted_kernels()
        self._kernels.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._kernels.__exit__(*error)


@pytest.mark.usefixtures("every_length", "quick_probes")
@pytest.mark.skipif(torch.cuda.is_available(), reason="it emulates graphs in Triton's interpreter")
def test_each_length_replays_from_a_graph_of_its_own_in_one_pool(pair, monkeypatch):
    pools, made = [], pair("eagle")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool: pools.append(pool) or graph)
    plan = plan_for(made.folder, **made.flags, **ADAPTIVE, speculative_num_steps=2, max_running_requests=1)
    triton = "core.backends.triton.attention.factory:make_kernel"
    bindings = tuple(
        replace(each, factory=triton) if each.phase in ("decode", "verify") else each for each in plan.bindings
    )
    speculation = replace(plan.speculation, host_planned=False)
    plan = replace(
        plan, bindings=bindings, speculation=speculation, fused_ops=True, overlap=True, graph_batch_sizes=(1,)
    )
    assert_matches(made.target, prompt(3), *generate(plan, [prompt(3)], greedy(9)))
    assert pools == [None, "shared", "shared"]


def test_a_wide_draft_is_whole_only_for_as_many_requests_as_keep_its_logits_small(pair):
    made, wide = pair("ngram"), {"speculative_num_steps": 15, "max_running_requests": 245}
    assert plan_for(made.folder, **made.flags, **wide, **ADAPTIVE).verify_limits == {16: 64, 4: 245, 1: 245}
    assert plan_for(made.folder, **made.flags, **wide).verify_limits == {16: 245}
