"""Tests structured output in the engine, against transformers with the forbidden logits removed."""

import json
import random
import threading
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from core import SamplingParams, embedded
from core.backends.ngram.worker import PromptLookup
from core.engine.structured import constraints
from core.messages import Request, Vocabulary
from core.testing.drafts import CHAIN, TREE, prompt
from core.testing.models import ranks
from tests.support.server import PATIENCE_S

pytest.importorskip("llguidance")

# Token 0 ends a text, and the others are letters.
LETTERS = "$abcdefghijk"
VOCABULARY = Vocabulary([each.encode() for each in LETTERS], [0], [0])
CYCLE, LENGTH = ["abcdefghij", "abcdefghijk", "bdf", "abcdefghijk", "cdefghijk", "k"], 24
PLAIN = {"speculative_algorithm": None}
CRAMPED = {"chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 96, "context_length": 80}


def grammar_of(regex):
    return json.dumps({"grammars": [{"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: /{regex}/'}]})


GRAMMAR = grammar_of(f"({''.join(f'[{each}]' for each in CYCLE)}){{{LENGTH // len(CYCLE)}}}")


def requests(count, **settings):
    """Make `count` requests, of which every third has no grammar."""
    settings = {"temperature": 0, "logprobs": 0} | settings
    return [
        Request(n, prompt(3 + 5 * n), SamplingParams(seed=n, **settings), 30, [0], grammar=GRAMMAR)
        if n % 3
        else Request(n, prompt(3 + 5 * n), SamplingParams(seed=n, **settings), 30, [])
        for n in range(count)
    ]


def run(loop, given, is_done=None):
    """Run the requests, and return each one's tokens and details, step by step."""
    loop.set_vocabulary(VOCABULARY)
    for request in given:
        loop.add(request)
    tokens, details = ({request.id: [] for request in given} for _ in range(2))
    while not (is_done(loop) if is_done else loop.idle):
        if output := loop.step():
            for number, new in output.tokens.items():
                tokens[number].append(new)
            for number, new in output.details.items():
                details[number].append(new)
    return tokens, details


def until_one_ends(loop):
    """Step until a request ends. Returns the ids that got tokens meanwhile, and those that ended."""
    heard, ended = set(), set()
    while not ended:
        if output := loop.step():
            heard |= output.tokens.keys()
            ended = {number for number, each in output.details.items() if each.finish_reason}
    return heard, ended


def joined(steps):
    return [token for step in steps for token in step]


@torch.no_grad()
def assert_greedy(model, given, tokens, details):
    for request in given:
        text = joined(tokens[request.id])
        assert len(text) == (LENGTH + 1 if request.grammar else request.max_tokens)
        logprobs = model(torch.tensor([request.prompt + text])).logits[0, len(request.prompt) - 1 : -1].log_softmax(-1)
        reported = [entry.value for each in details[request.id] for entry in each.logprobs]
        assert reported == pytest.approx(logprobs[range(len(text)), text].tolist(), abs=1e-3)
        for place, row in enumerate(logprobs):
            letters = LETTERS if not request.grammar else CYCLE[place % len(CYCLE)] if place < LENGTH else "$"
            assert text[place] == max(map(LETTERS.index, letters), key=row.__getitem__)


@pytest.fixture(autouse=True)
def no_mask_is_slow(monkeypatch):
    """Lift the masks' time budget, or a busy machine would decide which path a test takes."""
    monkeypatch.setattr(constraints, "_STEP_BUDGET_S", PATIENCE_S)


@pytest.fixture
def loop_of(pair, monkeypatch):
    def make(name, flags, **changes):
        with monkeypatch.context() as patch:
            patch.setattr(embedded, "build", lambda plan, build=embedded.build: build(replace(plan, **changes)))
            return pair(name).engine(**flags)._loop

    return make


@pytest.mark.parametrize(
    ("name", "flags", "overlap"), [("ngram", PLAIN, True), ("ngram", CHAIN, False), ("eagle", TREE, True)]
)
def test_greedy_text_is_the_best_that_the_grammar_allows_even_after_preemption(name, flags, overlap, loop_of, pair):
    given = requests(6)
    tokens, details = run(loop_of(name, flags | CRAMPED, overlap=overlap), given)
    assert_greedy(pair(name).target, given, tokens, details)
    constrained = [request.id for request in given if request.grammar]
    assert any(each.preemptions for number in constrained for each in details[number])
    assert any(len(step) > 1 for number in constrained for step in tokens[number]) == (flags is not PLAIN)


def test_a_grammar_that_allows_everything_changes_no_sampled_token_and_speculation_changes_none(loop_of):
    given = requests(3, temperature=1, top_p=0.9, frequency_penalty=0.4, presence_penalty=0.3)
    plain, speculating = loop_of("ngram", PLAIN), loop_of("ngram", TREE, overlap=True)

    def texts(loop, **changes):
        return list(map(joined, run(loop, [replace(each, **changes) for each in given])[0].values()))

    assert texts(plain) == texts(speculating)
    free = texts(plain, grammar=None, stop_tokens=[0])
    assert free == texts(plain, grammar=grammar_of(".*"), stop_tokens=[0])
    assert free == texts(speculating, grammar=grammar_of(".*"), stop_tokens=[0])


def test_tritons_sampler_takes_masked_logits(loop_of):
    request = replace(requests(2, temperature=2, top_k=2, repetition_penalty=1.2)[1], grammar=grammar_of("[ab]k"))
    tokens, _ = run(loop_of("ngram", PLAIN, fused_ops=True), [request])
    assert "".join(LETTERS[token] for token in joined(tokens[1])) in ("ak$", "bk$")


def test_requests_go_on_while_a_grammar_compiles_and_are_not_sampled_twice(loop_of, pair, monkeypatch):
    from core.grammar import masks

    compile_now, may_compile = masks.first_matcher, threading.Event()

    def first_matcher(tokenizer, grammar):
        assert grammar != GRAMMAR or may_compile.wait(PATIENCE_S)
        return compile_now(tokenizer, grammar)

    monkeypatch.setattr(masks, "first_matcher", first_matcher)
    loop, (free, slow, aborted) = loop_of("ngram", PLAIN, overlap=True), requests(3)
    with monkeypatch.context() as patch:
        patch.setattr(
            "core.engine.structured.constraints.resample", lambda *_: pytest.fail("a free request was resampled")
        )
        tokens, _ = run(loop, [slow, aborted, free], lambda loop: loop.scheduler.idle)
    assert [len(tokens[number]) for number in range(3)] == [30, 0, 0]
    loop.add(replace(slow, id=3, grammar=grammar_of("ab")))
    assert until_one_ends(loop) == ({3}, {3}) and not loop.idle
    loop.abort(aborted.id)
    may_compile.set()
    assert until_one_ends(loop) == ({slow.id}, {slow.id})


@pytest.mark.parametrize(("flags", "quick_s"), [(PLAIN, 0), (CHAIN, PATIENCE_S)], ids=["slow", "quick after all"])
def test_masks_that_are_computed_on_another_thread_give_the_same_text_and_block_nobody(
    flags, quick_s, loop_of, pair, monkeypatch
):
    from core.grammar import masks

    make_now, may_make = masks._timed_mask, threading.Event()
    monkeypatch.setattr(masks, "_timed_mask", lambda matcher: may_make.wait(PATIENCE_S) and make_now(matcher))
    monkeypatch.setattr(constraints, "_STEP_BUDGET_S", -1)
    monkeypatch.setattr(constraints, "_QUICK_MASK_S", quick_s)
    loop, (free, slow) = loop_of("ngram", flags | CRAMPED, overlap=True), requests(2)
    loop.set_vocabulary(VOCABULARY)
    loop.add(slow)
    while not loop.step():
        pass
    loop.add(free)
    assert until_one_ends(loop) == ({free.id}, {free.id})
    loop.abort(slow.id)
    may_make.set()
    given = requests(6)
    tokens, details = run(loop, given)
    assert_greedy(pair("ngram").target, given, tokens, details)
    assert any(each.preemptions for number in (1, 2, 4, 5) for each in details[number])


@pytest.mark.parametrize("flags", [PLAIN, CHAIN], ids=["plain", "chain"])
def test_a_grammar_that_proves_too_complex_ends_only_its_own_request(flags, loop_of, pair):
    # Each letter opens 3,000 alternatives at once, which is more than the parser takes.
    rules = "\n".join(f'r{n}: "c" /d{{{n}}}/' for n in range(1, 3001))
    lark = f'%llguidance {{"no_forcing": true}}\nstart: "a" "b" ({"|".join(f"r{n}" for n in range(1, 3001))})\n{rules}'
    given = requests(3)
    doomed = replace(given[1], id=3, grammar=json.dumps({"grammars": [{"lark_grammar": lark}]}))
    tokens, details = run(loop_of("ngram", flags, overlap=True), [doomed, *given])
    assert details[3][-1].finish_reason == "abort" and "too complex" in details[3][-1].failure
    assert_greedy(pair("ngram").target, given, tokens, details)


def test_ranks_schedule_alike_though_their_threads_take_different_times(pair, monkeypatch):
    from core.grammar import masks

    compile_now, first, stepped = masks.first_matcher, threading.Lock(), threading.Event()

    def first_matcher(*arguments):
        assert first.acquire(blocking=False) or stepped.wait(PATIENCE_S)
        return compile_now(*arguments)

    def work(loop, own):
        steps = iter(range(10**9))

        def is_done(loop):
            if next(steps) == 10:
                stepped.set()
            return loop.idle

        return run(loop, given, is_done)

    monkeypatch.setattr(masks, "first_matcher", first_matcher)
    # And each rank has its own idea of which masks are slow.
    monkeypatch.setattr(constraints, "time", SimpleNamespace(perf_counter=lambda: 2 * PATIENCE_S * random.random()))
    given, plan = requests(3), ranks.plan_for(pair("ngram").folder, tp_size=2, **pair("ngram").flags)
    one, other = ranks.on_every_rank(replace(plan, overlap=True), work)
    for each in (each for _, details in (one, other) for own in details.values() for each in own):
        each.queued_s = 0  # By each rank's own clock.
    assert one == other
    assert_greedy(pair("ngram").target, given, *one)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flags"), [("ngram", PLAIN), ("eagle", TREE)])
def test_under_graphs_with_overlap_the_text_is_the_best_that_the_grammar_allows(name, flags, pair):
    engine = pair(name).engine(**flags, device="cuda", dtype="float32", max_total_tokens=1024, max_running_requests=8)
    assert engine.plan.graph_batch_sizes and engine.plan.overlap
    given = requests(11)
    assert_greedy(pair(name).target, given, *run(engine._loop, given))
    sampled = requests(6, temperature=1, top_p=0.9, frequency_penalty=0.4)
    for number, steps in run(engine._loop, sampled)[0].items():
        text = [LETTERS[token] for token in joined(steps)]
        assert not number % 3 or all(map(str.__contains__, CYCLE * (LENGTH // len(CYCLE)) + ["$"], text))


@pytest.mark.parametrize(("flags", "overlap"), [(CHAIN, False), (TREE, True)])
def test_the_ngram_worker_proposes_from_the_text_that_the_grammar_left(flags, overlap, loop_of, monkeypatch):
    histories, propose = [], PromptLookup.propose

    def proposing(self, requests):
        histories.append(self._history[int(requests.rows), : int(requests.lengths) + 1].tolist())
        return propose(self, requests)

    monkeypatch.setattr(PromptLookup, "propose", proposing)
    loop = loop_of("ngram", flags | {"max_running_requests": 1}, overlap=overlap)
    for request in requests(3)[1:]:  # The second takes the first one's request index.
        histories.clear()
        text = [*request.prompt, *joined(run(loop, [request])[0][request.id])]
        assert histories and all(each[: len(text)] == text[: len(each)] for each in histories)
