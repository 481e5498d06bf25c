"""The worker's draft tokens, against a plain reference. Verification makes the output right even if they are wrong."""

import pytest
import torch

from core.engine.speculation.extension import Draft
from core.testing import drafts
from core.testing.drafts import CHAIN, HIDDEN, TREE, VOCAB, prompt
from core.testing.models import greedy, read_tensors, write_tensors
from core_spec_eagle.worker import EagleWorker

DRAFTS = ["mtp", "gqa_mtp", "eagle", "eagle3", "eagle3_on_mla"]


@pytest.fixture
def steps(monkeypatch):
    """Record each speculative step's sequence length, draft tokens and draft logits. Run one request at a time."""
    seen, logits, propose, compute = [], [], EagleWorker.propose, Draft.logits

    def proposing(self, requests):
        logits.clear()
        proposed = propose(self, requests)
        seen.append((int(requests.lengths), proposed, [each[0] for each in logits]))
        return proposed

    monkeypatch.setattr(
        Draft, "logits", lambda self, hidden_states: logits.append(compute(self, hidden_states)) or logits[-1]
    )
    monkeypatch.setattr(EagleWorker, "propose", proposing)
    return seen


def run(engine, steps):
    """Yield the text, draft tokens and draft logits of each speculative step of three prompts that share prefixes.

    The second prompt diverges from the first at a page boundary, where the draft's KV cache depends on the next token.
    """
    first = prompt(21)
    second = [*first[:12], (first[12] + 1) % VOCAB, *prompt(4)]
    for tokens, cached in ((first, 0), (second, 8), ([*second, 5], 16)):
        steps.clear()
        (output,) = engine.generate([tokens], greedy(12, temperature=1, seed=len(tokens)))
        assert output.cached_tokens == cached
        yield from (((tokens + output.token_ids)[: length + 1], *rest) for length, *rest in steps)


@pytest.mark.parametrize("name", DRAFTS)
def test_a_chain_has_the_reference_logits_at_every_position_of_every_step(name, speculative_pair, steps):
    draft, lengths = speculative_pair(name).draft, []
    for text, proposed, logits in run(
        speculative_pair(name).engine(**CHAIN, chunked_prefill_size=8, page_size=4), steps
    ):
        path = []
        for actual in logits:
            torch.testing.assert_close(actual[0], expected := draft.next_logits(text, path), atol=1e-4, rtol=1e-4)
            path.append(draft.target_token(int(expected.argmax())))
        assert (len(path), proposed.tokens[0].tolist()) == (3, path)
        lengths.append(len(text))
    assert max(torch.tensor(lengths).diff()) > 1, "no draft token was ever accepted"


@pytest.mark.parametrize("name", DRAFTS)
def test_a_tree_holds_the_likeliest_paths_of_a_plain_beam_search(name, speculative_pair, steps):
    draft = speculative_pair(name).draft
    for text, proposed, _ in run(speculative_pair(name).engine(**TREE, chunked_prefill_size=8, page_size=4), steps):
        beam, met = [(0.0, ())], []
        for _ in range(3):
            level = [
                (score + value.item(), (*path, draft.target_token(int(token))))
                for score, path in beam
                for value, token in zip(*draft.next_logits(text, path).log_softmax(0).topk(3), strict=True)
            ]
            beam, met = sorted(level, reverse=True)[:3], met + level
        paths = [()]
        for token, parent in zip(proposed.tokens[0].tolist(), proposed.parents[0].tolist(), strict=True):
            paths.append((*paths[parent], token))
        assert set(paths[1:]) == {path for _, path in sorted(met, reverse=True)[:8]}


def count_upwards(folder):
    """Rewrite a target so that each token is followed by the next, and its draft so that it knows.

    The token alone would leave the draft torn between two answers. Only the right hidden states cancel the wrong one.
    """
    identity, place = torch.eye(HIDDEN), torch.arange(VOCAB)
    successor = torch.zeros(HIDDEN, HIDDEN).index_put(((place + 1) % VOCAB, place), torch.ones(()))
    decoy = successor @ successor @ successor

    def rewritten(name, tensor):
        if "embed_tokens" in name:
            return identity[:VOCAB] * HIDDEN**0.5
        if "head.weight" in name:
            return successor[:VOCAB] * 10
        if name in ("fc.weight", "model.layers.2.eh_proj.weight"):
            return torch.cat([identity + decoy, successor - decoy @ successor], dim=1) / 2
        return torch.ones_like(tensor) if "norm" in name else torch.zeros_like(tensor)

    write_tensors(folder, {name: rewritten(name, each).clone() for name, each in read_tensors(folder).items()})
    if (pickled := folder / "draft" / "pytorch_model.bin").exists():
        torch.save({name: rewritten(name, each) for name, each in torch.load(pickled).items()}, pickled)


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("make", [drafts.mtp, drafts.eagle])
def test_a_draft_built_to_agree_reaches_the_full_accept_length(make, shape, tmp_path):
    made = make(tmp_path)
    count_upwards(tmp_path)
    prompts = [[n % VOCAB for n in range(length)] for length in (1, 7, 30)]
    outputs = made.engine(**shape, chunked_prefill_size=8).generate(prompts, greedy(41))
    for tokens, output in zip(prompts, outputs, strict=True):
        assert output.token_ids == [(len(tokens) + n) % VOCAB for n in range(41)]
        assert (output.decode_steps, output.accepted_draft_tokens) == (10, 30)
