import random
from itertools import pairwise

import pytest

from core import SamplingParams
from core.messages import Details, Request
from core.text.generation import Generation


class Pieces:
    """A tokenizer whose tokens are the given pieces of text."""

    special = frozenset()

    def __init__(self, pieces):
        self.pieces = ["", *pieces]

    def has_text(self, token):
        return bool(self.pieces[token])

    def decode(self, tokens, skip_special_tokens):
        return "".join(self.pieces[token] for token in tokens)


def run(pieces, reason="length", per_step=1, **params):
    """Return the output that a reader gets after each step."""
    generation = Generation(Request(0, [0], SamplingParams(**params), len(pieces), []), Pieces(pieces))
    tokens, outputs = list(range(1, len(pieces) + 1)), []
    while not generation.finished:
        step, tokens = tokens[:per_step], tokens[per_step:]
        generation.add(step, None if tokens else Details(finish_reason=reason))
        outputs.append(generation.take())
    return outputs


@pytest.mark.parametrize("keep_stop", [False, True])
def test_a_stop_string_has_the_same_effect_however_the_text_is_split(keep_stop):
    for seed in range(1000):
        rng = random.Random(seed)
        text = "".join(rng.choices("abc", k=16))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        if seed % 2:
            stops += [text[6:11], text[7:9]]  # One begins first, and the other ends first.
        expected = (text, "length", None)
        for end in range(len(text) + 1):
            if matched := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
                expected = (text[: end if keep_stop else end - len(matched)], "stop", matched)
                break
        cuts = [0, *sorted(rng.sample(range(1, 16), rng.randrange(16))), 16]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        outputs = run(pieces, per_step=rng.randint(1, 3), stop=stops, keep_stop=keep_stop)
        last = outputs[-1]
        assert ("".join(each.text for each in outputs), last.finish_reason, last.matched_stop) == expected, seed


def test_text_is_held_only_while_it_may_begin_a_stop_string():
    assert [each.text for each in run(["aE", "N", "x", "EN"], stop="END")] == ["a", "", "ENx", "EN"]


def test_tokens_after_a_stop_string_in_the_same_step_are_dropped():
    (output,) = run(["a", "b", "c"], per_step=3, stop="b")
    assert (output.text, output.token_ids, output.completion_tokens) == ("a", [1, 2], 2)


@pytest.mark.parametrize(("keep_stop", "text"), [(False, "aE"), (True, "aE!")])
def test_a_stop_token_is_counted_and_releases_held_text(keep_stop, text):
    (output,) = run(["a", "E", "!"], "stop", per_step=3, stop="END", keep_stop=keep_stop)
    assert (output.text, output.token_ids, output.matched_stop) == (text, [1, 2, 3], 3)
