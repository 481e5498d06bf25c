"""Tests the draft tokens that the n-gram worker proposes."""

import pytest
import torch

from core import Engine
from core.api import DecodeBatch, SpeculativeNeed
from core.backends.ngram.worker import PromptLookup
from core.testing.kernels import DEVICE, context
from core.testing.models import greedy
from tests.support.published import SMOLLM2
from tests.support.server import Server


def draft_tokens(text, steps, top_k=1):
    sizes = {"steps": steps, "top_k": top_k, "draft_tokens": 1 + steps * top_k}
    need = SpeculativeNeed(device="cpu", dtype="float32", algorithm="NGRAM", draft_kind="none", **sizes)
    worker, tokens = PromptLookup(need, context("float32"), None), torch.tensor(list(text.encode()), device=DEVICE)
    worker.admit(3, torch.full_like(tokens, ord("?")).repeat(2))  # An earlier request at this index.
    worker.admit(3, tokens)
    rows, length = torch.tensor([[3], [len(text) - 1]], dtype=torch.int32, device=DEVICE)
    proposed = bytes(worker.propose(DecodeBatch(rows, length, tokens[-1:])).tokens[0].tolist()).decode()
    return [proposed[branch::top_k] for branch in range(top_k)]


def test_it_follows_the_longest_match_and_the_latest_among_equals():
    assert draft_tokens("the cat, a bat; the cat", 4) == [", a "]
    assert draft_tokens("ab1 ab2 xb3_ab", 2) == ["2 "]
    assert draft_tokens("xyzxy", 7) == ["zxyzxyz"]
    assert draft_tokens("q", 2) == ["qq"]


def test_the_branches_of_a_tree_start_differently():
    assert draft_tokens("ab1. ab2, ab2; xb3!_ab", 2, top_k=3) == ["2;", "1.", "3!"]


@pytest.mark.hub
def test_a_real_model_that_copies_its_prompt_needs_fewer_steps():
    passage = "The lighthouse keeper climbed ninety-one steps each evening, trimmed the wick, and wrote in the log."
    text = f"{passage}\n{passage}\n"
    (plain,) = Engine(SMOLLM2, device="cpu", context_length=256).generate([text], greedy(21))
    flags = "--context-length", 256, "--speculative-algorithm", "NGRAM"
    with Server(SMOLLM2, *flags) as server:
        sampling = {"temperature": 0, "max_new_tokens": 21}
        reply = server.ready().post("/generate", text=text, sampling_params=sampling)
        stopped = server.post("/generate", text=text, sampling_params=sampling | {"stop": "ninety"})
    meta = reply["meta_info"]
    assert reply["output_ids"] == plain.token_ids
    assert (meta["spec_verify_ct"], meta["spec_accept_length"], meta["spec_accept_rate"]) == (5, 4, 1)
    assert (meta["spec_num_correct_drafts"], meta["spec_num_proposed_drafts"]) == (15, 15)
    assert stopped["text"] == "The lighthouse keeper climbed "
