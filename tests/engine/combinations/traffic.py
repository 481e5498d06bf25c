"""Draws random requests, and checks their outputs against transformers."""

import json
from dataclasses import dataclass
from statistics import median

import torch
from msgspec.structs import replace

from core.messages import Request, Vocabulary
from core.testing.drafts import VOCAB
from core.testing.models import greedy
from core.testing.models.media import picture
from tests.engine.combinations.subject import ADAPTERS

FIRST_TURNS = 6
_GRAMMAR = json.dumps({"grammars": [{"lark_grammar": "start: /([bc][b-i][b-i][d-g]){40}/"}]})
_ALLOWED = [(1, 2), range(1, 9), range(1, 9), (3, 4, 5, 6)]
"""The tokens that the grammar allows in turn."""
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Asked:
    """A request, with the steps at which it arrives and is aborted, and the parts of its message if it has an image."""

    request: Request
    step: int = 0
    abort_step: int | None = None
    parts: list | None = None

    @property
    def adapter_name(self):
        return [None, *ADAPTERS][self.request.adapter]


def vocabulary(plan):
    pieces = [bytes([ord("a") + token]) if token < VOCAB else b"#%d" % token for token in range(plan.model.vocab_size)]
    return Vocabulary(pieces, [0], [0])


def random_requests(rng, subject, plan, is_guessable):
    """Return requests that share prefixes. If `is_guessable`, they are biased to the tokens 1 and 2."""
    asked, stems = [], [rng.choices(range(9), k=rng.choice([20, 50, 70])) for _ in range(2)]
    for number in range(FIRST_TURNS):
        prompt = rng.choice(stems)[: rng.choice([0, 17, 99, 99])] + rng.choices(range(9), k=rng.choice([0, 1, 9]))
        prompt, parts, media, changes = prompt or [3], None, (), {}
        if plan.towers and rng.random() < 0.6:
            text = "".join(map(str, prompt))
            parts = [text[:17], picture(rng.randrange(2)), text[17:40]]
            encoded = subject.vision.encode(plan, *parts)
            prompt, media = list(encoded.tokens), encoded.media
            changes |= {"logit_bias": {plan.towers[0].token: -100.0}}  # transformers would take it for an image's.
        changes |= {"logit_bias": {1: 20.0, 2: 20.0}} if is_guessable else {}
        changes |= {"prompt_logprobs_from": rng.randrange(len(prompt))} if rng.random() < 0.2 else {}
        changes |= {"frequency_penalty": 0.3} if rng.random() < 0.2 else {}
        changes |= {"temperature": 1, "top_k": 3, "seed": number} if rng.random() < 0.2 else {}
        room = plan.context_length - len(prompt)
        most, priority = min(rng.choice([1, 2, 9, 20, 30, 30, room if room < 55 else 5]), room), rng.choice([0, 0, 1])
        request = Request(
            id=number,
            prompt=prompt,
            params=greedy(most, **changes),
            max_tokens=most,
            stop_tokens=[7] if rng.random() < 0.15 else [],
            grammar=_GRAMMAR if rng.random() < 0.25 else None,
            media=media,
            adapter=rng.randrange(1 + len(ADAPTERS)) if plan.lora else 0,
            priority=priority,
            preempts_below=priority,
        )
        step = rng.choice([0, 0, rng.randrange(70)])
        asked.append(Asked(request, step, step + rng.randrange(12) if rng.random() < 0.1 else None, parts))
    return asked


def next_turns(plan, answered):
    """Return requests that continue those that were answered, and so may find even a reply in the prefix cache."""
    turns = []
    for asked, output, _ in answered:
        first, prompt = asked.request, [*asked.request.prompt, *output.token_ids, 4]
        if len(prompt) + 6 <= plan.context_length:
            params = replace(first.params, max_tokens=6, prompt_logprobs_from=None)
            request = replace(first, id=first.id + FIRST_TURNS, prompt=prompt, params=params, max_tokens=6)
            turns.append(Asked(request, first.id, None, asked.parts))
    return turns


def assert_right(subject, plan, answered, has_updates=False):
    """Check each `(asked, output, the weights' version for each token)`.

    transformers has no FP8 KV, so a plain engine is then the oracle. A rare value that rounds the other way moves all
    later logprobs of its request, so only the median gap is bounded.
    """
    is_exact, gaps = plan.kv.dtype == plan.dtype, []
    for asked, output, versions in answered:
        request, params, reply = asked.request, asked.request.params, output.token_ids
        if asked.abort_step is None:
            is_stopped = reply and reply[-1] in request.stop_tokens
            assert output.finish_reason == ("stop" if is_stopped else "length"), output.failure
            assert is_stopped or len(reply) == request.max_tokens
        assert [each.token for each in output.logprobs] == reply
        expected = {version: subject.logprobs(asked, reply, version) for version in set(versions)}
        for index, (entry, version) in enumerate(zip(output.logprobs, versions, strict=True)):
            row = expected[version][len(request.prompt) - 1 + index]
            gaps += [abs(value - row[token].item()) for token, value in [(entry.token, entry.value), *entry.top]]
            allowed = list(_ALLOWED[index % len(_ALLOWED)] if request.grammar else range(len(row)))
            assert entry.token in allowed
            assert not is_exact or _can_be_sampled(entry.token, row, allowed, params, reply[:index]), request
        if reply and (first := params.prompt_logprobs_from) is not None:
            assert [each.token for each in output.prompt_logprobs] == request.prompt[first:]
            for position, entry in enumerate(output.prompt_logprobs, first):
                if position and not has_updates:  # An update may come between two chunks.
                    gaps.append(abs(entry.value - expected[0][position - 1, entry.token].item()))
        assert not is_exact or max(gaps, default=0) < _TOLERANCE, request
    if not is_exact:
        values = [entry.value for _, output, _ in answered for entry in output.logprobs]
        pairs = zip(values, subject.plain_logprobs(plan, answered), strict=True)
        assert median(abs(value - plain) for value, plain in pairs) < _TOLERANCE


def _can_be_sampled(token, logprobs, allowed, params, earlier):
    counts = torch.bincount(torch.tensor(earlier).long(), minlength=len(logprobs))
    scores = logprobs - params.frequency_penalty * counts
    scores[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()))
    kept = scores[allowed].topk(1 if params.greedy else min(params.top_k, len(allowed))).values
    return scores[token] > kept[-1] - _TOLERANCE
