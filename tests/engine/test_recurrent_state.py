"""Tests recurrent state in the whole engine against transformers: snapshots, chunks, preemption, drafts and ranks."""

import json
from functools import cache
from pkgutil import resolve_name

import pytest
import torch
from msgspec.structs import replace

from core import Engine, embedded
from core.api import DraftTokens
from core.engine.runner.states import RecurrentStates
from core.engine.worker.startup.build import build
from core.messages import Request, Vocabulary
from core.testing.models import assert_matches, greedy, random_prompt, ranks
from core.testing.models.families import EOS
from tests.support.hybrid import write_hybrid

FLAGS = {"device": "cpu", "max_total_tokens": 2048, "max_running_requests": 4, "mamba_track_interval": 64}
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_num_steps": 3}
TRITON = "core.backends.triton.recurrent.factory:make_kernel"
TEXT = random_prompt(200)
HYBRIDS = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h", "nemotron-3-nano", "nemotron-3-super"]


def slow_except(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in HYBRIDS]


ALSO_MAMBA = pytest.mark.parametrize("family", slow_except("qwen3.5", "nemotron-3-super"))
ALSO_MAMBA_AND_NEXT = pytest.mark.parametrize("family", slow_except("qwen3.5", "nemotron-3-super", "qwen3-next"))


@pytest.fixture(params=slow_except("qwen3.5"))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: (folder := tmp_path_factory.mktemp(family), write_hybrid(folder, family)))


@pytest.fixture(scope="module")
def started():
    @cache
    def engine(folder, **flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(embedded, "build", lambda plan: build(replace(plan, overlap=True)))
            return Engine(folder, **FLAGS | flags)

    return engine


@pytest.fixture
def hybrid(family, written):
    return written(family)


@pytest.fixture
def start(hybrid, started):
    """`start(**flags)` is an engine with an empty prefix cache. Like a GPU's, it uses overlap scheduling."""

    def flushed(**flags):
        engine = started(hybrid[0], **flags)
        assert engine.flush_cache()
        assert engine._loop.free_state_slots == engine.plan.kv.state.slots
        return engine

    return flushed


@pytest.fixture
def check(hybrid):
    """`check(engine, *prompts)` generates from the prompts at once, and compares each output with transformers."""

    def checked(engine, *prompts, tokens=3, **changes):
        outputs = engine.generate(prompts, greedy(tokens, **changes))
        for prompt, output in zip(prompts, outputs, strict=True):
            assert_matches(hybrid[1], prompt, output)
        return outputs

    return checked


def cached(outputs):
    return [each.cached_tokens for each in outputs]


@ALSO_MAMBA
def test_the_model_remembers_enough_for_a_wrong_snapshot_to_show(start, check, monkeypatch):
    engine, prefill = start(), RecurrentStates.prefill

    def from_the_neighbour(states, rows, starts, query_starts, changes):
        changes.sources.update(dict.fromkeys(changes.sources, taken[64]))
        return prefill(states, rows, starts, query_starts, changes)

    check(engine, TEXT[:140])
    pool = engine._loop.scheduler.groups.states
    taken = dict(zip((64, 128), pool.snapshots[pool.snapshots.nonzero()].tolist(), strict=True))
    monkeypatch.setattr(RecurrentStates, "prefill", from_the_neighbour)
    with pytest.raises(AssertionError):
        check(engine, TEXT[:190])


@pytest.mark.parametrize("page_size", [16, pytest.param(1, marks=pytest.mark.slow)])
@ALSO_MAMBA_AND_NEXT
def test_warm_equals_cold_one_token_either_side_of_every_snapshot(page_size, start, check):
    engine = start(page_size=page_size)
    assert cached(check(engine, TEXT[:195])) == [0]
    lengths = [boundary + offset for boundary in (64, 128, 192) for offset in (-1, 0, 1)]
    assert cached(check(engine, *(TEXT[:length] for length in lengths))) == [0, 0, 64, 64, 64, 128, 128, 128, 192]
    branches = [TEXT[:length] + random_prompt(5, length) for length in lengths]
    assert cached(check(engine, *branches)) == [0, 64, 64, 64, 128, 128, 128, 192, 192]


@pytest.mark.parametrize("chunk", [23, 64, pytest.param(65, marks=pytest.mark.slow)])
def test_prompts_that_end_one_token_either_side_of_a_chunk(chunk, start, check):
    engine = start(chunked_prefill_size=chunk)
    for length in (chunk - 1, chunk, chunk + 1):
        check(engine, random_prompt(length), prompt_logprobs_from=0)
    assert cached(check(engine, TEXT[:130], random_prompt(2), TEXT[:129], TEXT[:70])) == [0, 0, 128, 64]


def test_a_state_is_recomputed_over_shared_pages_and_then_saved_where_the_prompts_part(start, check):
    engine, system = start(), random_prompt(200, seed=1)
    # The first prompt's snapshots are at 64, 128 and 256, and then later.
    prompts = [system + random_prompt(length) for length in (450, 20, 9)]
    assert [cached(check(engine, each)) for each in prompts] == [[0], [128], [192]]


def test_a_system_prompt_hits_fully_at_its_second_use(start, check):
    engine, system = start(), [*random_prompt(200, seed=1), EOS]
    prompts = [system + random_prompt(length) for length in (450, 20)]
    assert [cached(check(engine, each)) for each in prompts] == [[0], [192]]


def test_the_samples_of_one_prompt_start_from_one_snapshot(start, check):
    assert cached(check(start(), *[TEXT[:70]] * 4)) == [0, 64, 64, 64]


@pytest.mark.parametrize("flags", [{}, NGRAM], ids=["plain", "speculating"])
@pytest.mark.parametrize("stop", [62, 63, 64, 65])
def test_the_next_turn_hits_a_reply_that_stopped_either_side_of_a_snapshot(stop, flags, start, check):
    """The stop token is at position `stop`. The step launched past it decodes a token that the next turn lacks."""
    engine, prompt = start(**flags), TEXT[:59]
    reply = check(engine, prompt, tokens=stop - 58)[0].token_ids
    assert reply[-1] not in reply[:-1] and engine.flush_cache()
    assert engine.generate([prompt], greedy(20, stop_token_ids=reply[-1:]))[0].token_ids == reply
    (hit,) = cached(check(engine, prompt + reply + random_prompt(4)))
    assert hit == (64 if stop >= 64 else 0) or stop == 63


@pytest.mark.parametrize("flags", [{}, NGRAM], ids=["plain", "speculating"])
@ALSO_MAMBA
def test_preempted_requests_resume_in_the_slots_that_others_left(flags, start, check):
    engine = start(max_total_tokens=176, page_size=4, max_mamba_cache_size=4, **flags)
    outputs = check(engine, *(random_prompt(length) for length in (60, 66, 30, 1, 2)), tokens=24)
    assert any(each.preemptions for each in outputs)


@ALSO_MAMBA
def test_one_slot_serves_one_request_after_another(start, check):
    engine = start(max_mamba_cache_size=1)
    assert cached(check(engine, TEXT[:70], TEXT[:1], TEXT[:70])) == [0, 0, 0]


def script_drafts(engine, monkeypatch, text, right):
    """Make each step's first `right` draft tokens continue `text`, and the others differ from it."""

    def propose(worker, batch):
        following = [(text + [0] * 9)[length + 1 : length + 4] for length in batch.lengths.tolist()]
        tokens = torch.tensor(following, dtype=torch.int32)
        return DraftTokens(tokens.where(torch.arange(3) < right, (tokens + 1) % 256), None)

    monkeypatch.setattr(resolve_name(engine.plan.speculation.factory), "propose", propose)


@pytest.mark.parametrize("right", range(4))
@ALSO_MAMBA
def test_every_accepted_count_commits_the_right_state_and_snapshot(right, start, check, monkeypatch):
    for length in range(58 - right, 59):  # The snapshot at 64 falls on each of a step's accepted tokens in turn.
        prompt = TEXT[:length]
        text = prompt + check(start(), prompt, tokens=13)[0].token_ids
        script_drafts(engine := start(**NGRAM), monkeypatch, text, right)
        assert check(engine, prompt, tokens=13)[0].decode_steps == 12 // (right + 1)
        assert cached(check(engine, text[:66], tokens=1)) == [64]


def test_draft_tokens_that_a_grammar_takes_back_never_reach_the_state(hybrid, start, check, monkeypatch):
    """The drafts are what the model would say unconstrained, so a step accepts them all before resampling."""
    engine, model, prompt = start(**NGRAM), hybrid[1], TEXT[:56]
    loop, text, allowed = engine._loop, list(prompt), range(1, 128)

    def best(tokens, choices):
        return choices[model(torch.tensor([tokens])).logits[0, -1, choices].argmax()]

    expected = list(prompt)
    for _ in range(14):
        expected.append(best(expected, allowed))

    def propose(worker, batch):
        free = expected[: int(batch.lengths) + 1]
        for _ in range(3):
            free.append(best(free, range(model.config.vocab_size)))
        return DraftTokens(torch.tensor([free[-3:]], dtype=torch.int32), None)

    monkeypatch.setattr(resolve_name(engine.plan.speculation.factory), "propose", propose)
    words = [bytes([min(token, 255)]) for token in range(model.config.vocab_size)]
    loop.set_vocabulary(Vocabulary(words, [0], [0]))
    grammar = json.dumps({"grammars": [{"lark_grammar": r"start: /[\x01-\x7f]+/"}]})
    never_ending = greedy(14, logit_bias={0: -100})  # The grammar would allow the end token.
    loop.add(Request(10**6, prompt, never_ending, 14, [], grammar=grammar))
    kept = []
    while not loop.idle:
        kept += [output.tokens[10**6]] if (output := loop.step()) and output.tokens else []
    text += [token for each in kept for token in each]
    assert text == expected and len({len(each) for each in kept[1:]}) > 1
    monkeypatch.undo()
    assert cached(check(engine, text[:66], tokens=1)) == [64]


@pytest.mark.parametrize("flags", [{}, NGRAM], ids=["plain", "speculating"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-3-super"])
@pytest.mark.usefixtures("quick_probes")
def test_the_triton_kernels_leave_snapshots_that_later_requests_hit(device, flags, hybrid, check, monkeypatch):
    """On a GPU this runs in graphs, where a batch of three is padded. On a CPU the kernels are interpreted."""

    def with_triton(plan):
        own = [replace(each, factory=TRITON) if each.kind == "recurrent" else each for each in plan.bindings]
        return build(replace(plan, bindings=tuple(own), overlap=True))

    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is off")
        monkeypatch.setattr(embedded, "build", with_triton)
    engine = Engine(hybrid[0], **FLAGS | flags | {"device": device, "dtype": "float32"})
    assert device == "cpu" or engine.plan.graph_batch_sizes
    short = random_prompt(60)
    outputs = check(engine, TEXT[:140], short, TEXT[:65], tokens=7)
    assert cached(outputs) == [0, 0, 64]
    assert cached(check(engine, short + outputs[1].token_ids, TEXT[:129])) == [64, 128]


@pytest.mark.parametrize("flags", [{}, NGRAM], ids=["plain", "speculating"])
@pytest.mark.parametrize("layout", [{}, {"attn_dp_size": 2}], ids=["tp", "dp-attention"])
def test_two_ranks(layout, flags, hybrid):
    plan = ranks.plan_for(hybrid[0], tp_size=2, chunked_prefill_size=128, **FLAGS | layout | flags)
    prompts = [TEXT[:length] for length in (70, 62, 65, 3, 129)]
    outputs = ranks.generate(plan, prompts, greedy(6))
    assert any(cached(outputs))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(hybrid[1], prompt, output)
