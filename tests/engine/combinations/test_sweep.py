"""Random combinations of models, flags, requests and control operations are refused, or match transformers.

Each also checks that all ranks agree, and that every page and slot comes back. `SWEEP_SEEDS=20` runs more of them.
"""

import asyncio
import dataclasses
import os
import random
import threading
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from core.engine.cache import host_tier
from core.engine.speculation.draft_length import DraftLengthChooser
from core.engine.speculation.extension import Draft
from core.engine.speculation.speculative_step import SpeculativeStep
from core.planning.solve.features.pairing import differences, profile_of
from core.testing.drafts import ReferenceDraft
from core.testing.models.ranks import on_every_rank
from tests.engine.combinations.flags import planned, random_flags
from tests.engine.combinations.models import MODELS
from tests.engine.combinations.rank import Rank
from tests.engine.combinations.subject import Subject
from tests.engine.combinations.traffic import Asked, assert_right, next_turns, random_requests
from tests.support.server import as_output
from tests.support.workers import Worker, through

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("quick_probes", "random_choices"),
    pytest.mark.parametrize("name", MODELS),
    pytest.mark.parametrize("seed", range(int(os.environ.get("SWEEP_SEEDS", "2")))),
]

PAIRED = ("page_size", "kv_cache_dtype", "disable_hybrid_swa_memory", "enable_deterministic_inference", "lora_paths")
PAIRED += ("speculative_algorithm", "speculative_draft_model_path")


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return cache(lambda name: Subject(MODELS[name](tmp_path_factory.mktemp("subject"))))


@pytest.fixture
def rng(name, seed, request):
    return random.Random(f"{request.function.__name__} {name} {seed}")


@pytest.fixture
def random_choices(rng, monkeypatch):
    """Choose draft lengths at random, and whether admission waits for the host tier's loads."""
    choices = [rng.randrange(6) for _ in range(101)]

    def choose(self, batch_size):
        self._steps += 1
        return self._lengths[choices[self._steps % len(choices)] % len(self._lengths)]

    monkeypatch.setattr(DraftLengthChooser, "choose", choose)
    monkeypatch.setattr(host_tier, "BRIEF_LOAD_BYTES", rng.choice([0, 2**30]))


@pytest.fixture
def is_guessable(rng, monkeypatch):
    """In half of the cases, replace every draft token by 1 or 2. Requests are then biased to those, and accept many."""
    propose = SpeculativeStep._propose

    def guessing(*arguments):
        proposed = propose(*arguments)
        return dataclasses.replace(proposed, tokens=1 + proposed.tokens % 2)

    if guesses := rng.random() < 0.5:
        monkeypatch.setattr(SpeculativeStep, "_propose", guessing)
    return guesses


def random_events(rng, subject, plan):
    kinds = ["retract", "pause in place", "flush"] + ["release"] * plan.memory_saver
    if not subject.is_quantized and plan.kv.dtype == plan.dtype:  # Otherwise the new weights would have no oracle.
        kinds += ["update"] * 3 + ["lose the weights"] * plan.memory_saver
    return {rng.randrange(2, 60): rng.choice(kinds) for _ in range(rng.randrange(4))}


def record_drafts(monkeypatch, thread):
    """Return a list that gets the request's id, its length and the first logits of each draft before any update."""
    drafts, propose, compute = [], SpeculativeStep._propose, Draft.logits

    def recording(self, requests, width):
        thread.logits = []
        proposed = propose(self, requests, width)
        if thread.logits and not thread.rank.has_new_weights:
            ids = thread.rank.loop.scheduler.request_ids(requests.rows.numpy())
            own = zip(requests.rows.tolist(), ids, requests.lengths.tolist(), thread.logits[0][:, 0], strict=True)
            drafts.extend(each[1:] for each in own if each[0])
        return proposed

    monkeypatch.setattr(SpeculativeStep, "_propose", recording)
    monkeypatch.setattr(Draft, "logits", lambda *args: thread.logits.append(compute(*args)) or thread.logits[-1])
    return drafts


def assert_drafts_are_right(subject, plan, answered, drafts):
    """A wrong draft cache would change only how many draft tokens are accepted, so compare the draft's logits."""
    if not isinstance(reference := subject.pair.draft, ReferenceDraft) or plan.kv.dtype != plan.dtype:
        return
    if plan.layout.attention_dp > 1 and any(asked.request.grammar for asked, _, _ in answered):
        return  # A draft with experts is then not told of resampled tokens.
    for asked, output, _ in answered:
        request, text = asked.request, asked.request.prompt + output.token_ids
        own = [each[1:] for each in drafts if each[0] == request.id and each[1] < len(text) - 1]
        for length, logits in () if request.adapter or request.media else own[:1] + own[1:][-1:]:
            expected = reference.next_logits(text[: length + 1])
            expected = expected[subject.hot_tokens] if plan.speculation.token_map else expected
            torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


def test_an_engine(name, rng, is_guessable, subjects, monkeypatch):
    subject, thread = subjects(name), threading.local()
    planning, _ = planned(subject, random_flags(rng, subject))
    plan = replace(planning.plan, overlap=rng.random() < 0.7)
    asked, events = random_requests(rng, subject, plan, is_guessable), random_events(rng, subject, plan)
    has_updates = bool({"update", "lose the weights"} & set(events.values()))
    updates = [subject.update(planning, version) for version in (0, 1) if has_updates]
    drafts = record_drafts(monkeypatch, thread)

    def work(loop, ranks):
        thread.rank = Rank(plan, loop, updates)
        return ranks.dp_group.rank, thread.rank.serve(asked, events)

    by_group = {}
    for group, own in on_every_rank(plan, work):
        assert [each[1:] for each in own] == [each[1:] for each in by_group.setdefault(group, own)], "ranks disagree"
    answered = [each for own in by_group.values() for each in own]
    assert_right(subject, plan, answered, has_updates)
    assert_drafts_are_right(subject, plan, answered, drafts)


def body_of(asked):
    request, params = asked.request, asked.request.params
    sampling = {name: getattr(params, name) for name in ("temperature", "top_k", "frequency_penalty", "logit_bias")}
    sampling |= {"max_new_tokens": request.max_tokens, "ignore_eos": True}
    body = {"input_ids": request.prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2}
    body |= {"priority": request.priority, "lora_path": asked.adapter_name}
    return body | ({} if params.prompt_logprobs_from is None else {"logprob_start_len": params.prompt_logprobs_from})


def test_a_prefill_worker_and_a_decode_worker(name, rng, is_guessable, subjects):
    subject, overlap = subjects(name), rng.random() < 0.7

    def drawn(mode):
        own = {"disaggregation_mode": mode, "enable_multimodal": False, "enable_priority_scheduling": True}
        return random_flags(rng, subject) | own

    planning, decode_flags = planned(subject, drawn("decode"))
    free = {key: value for key, value in drawn("prefill").items() if key not in PAIRED}
    peer, prefill_flags = planned(subject, free | {key: decode_flags[key] for key in PAIRED if key in decode_flags})
    if differences(profile_of(peer.plan), profile_of(plan := planning.plan)) or bool(peer.plan.lora) != bool(plan.lora):
        pytest.skip("refused: the workers do not fit together")
    requests = random_requests(rng, subject, plan, is_guessable)
    asked = [Asked(replace(each.request, grammar=None, stop_tokens=[])) for each in requests]

    def worker(flags):
        mode = flags.pop("disaggregation_mode")
        return Worker(subject.pair.folder, mode, lambda plan: replace(plan, overlap=overlap), **flags)

    async def ask(each, *workers):
        _, decoded = await through(*workers, body_of(each))
        assert decoded.status_code == 200, decoded.text
        output = as_output(reply := decoded.json())
        output.finish_reason = reply["meta_info"]["finish_reason"]["type"]
        return each, output, [0] * len(output.token_ids)

    async def serve():
        async with worker(prefill_flags) as prefill, worker(decode_flags) as decode:
            first = await asyncio.gather(*(ask(each, prefill, decode) for each in asked))
            return first + await asyncio.gather(*(ask(each, prefill, decode) for each in next_turns(plan, first)))

    assert_right(subject, plan, asyncio.run(serve()))
