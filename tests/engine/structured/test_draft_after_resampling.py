"""When a grammar makes the engine resample a token, the draft model must continue from the new token."""

import json

import pytest
import torch

from core.engine.speculation.extension import Draft
from core.messages import Request, Vocabulary
from core.testing.drafts import CHAIN, TREE, VOCAB, prompt
from core.testing.models import greedy
from core_spec_eagle.worker import EagleWorker


@pytest.fixture
def steps(monkeypatch):
    """Record each speculative step's sequence length, and the draft's logits at each position of that step."""
    seen, propose, compute = [], EagleWorker.propose, Draft.logits

    def recording_propose(self, batch):
        seen.append((int(batch.lengths), []))
        return propose(self, batch)

    def recording_logits(self, hidden_states):
        seen[-1][1].append(logits := compute(self, hidden_states))
        return logits

    monkeypatch.setattr(EagleWorker, "propose", recording_propose)
    monkeypatch.setattr(Draft, "logits", recording_logits)
    return seen


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("name", ["mtp", "eagle3"])
def test_the_draft_follows_the_tokens_that_a_grammar_resampled(name, shape, pair, steps):
    loop, text = pair(name).engine(**shape, page_size=4)._loop, prompt(8)
    loop.set_vocabulary(Vocabulary([bytes([ord("a") + token]) for token in range(VOCAB)], [0], [0]))
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([bc][b-l][b-l][d-g])+/"}]})
    loop.add(Request(0, list(text), greedy(24, temperature=1, seed=0), 24, [], grammar=grammar))
    while not loop.idle:
        text += output.tokens.get(0, []) if (output := loop.step()) else []
    assert len(steps) > 5
    for length, logits in steps:
        expected = pair(name).draft.next_logits(text[: length + 1])
        torch.testing.assert_close(logits[0][0, 0], expected, atol=1e-4, rtol=1e-4)


def test_a_next_turn_does_not_reuse_the_drafts_kv_for_a_token_that_was_replaced(pair, steps):
    engine, text = pair("eagle").engine(**CHAIN, page_size=1, max_total_tokens=256), prompt(2)
    (free,) = engine.generate([text], greedy(1))
    forced, loop = free.token_ids[0] % (VOCAB - 1) + 1, engine._loop
    loop.set_vocabulary(Vocabulary([bytes([ord("a") + token]) for token in range(VOCAB)], [0], [0]))
    grammar = json.dumps({"grammars": [{"lark_grammar": f"start: /{chr(ord('a') + forced)}+/"}]})
    loop.add(Request(99, list(text), greedy(1), 1, [], grammar=grammar))
    while not loop.idle:
        loop.step()
    (output,) = engine.generate([text := [*text, forced, 3]], greedy(3))
    expected = pair("eagle").draft.next_logits(text + output.token_ids[:1])
    torch.testing.assert_close(steps[0][1][0][0, 0], expected, atol=1e-4, rtol=1e-4)
