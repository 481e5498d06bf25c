import random

import pytest
import tokenizers

from core.text.detokenizer import Detokenizer

WORDS = ["the", " the", " cat", " ", "  ", "\n", "é", "ï", "你好", "世", "🙂", " नमस्ते", ",", "</s>", "</s>" * 40]


def pieces(tokenizer, prompt, tokens, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special if skip else ())
    return [*map(detokenizer.add, tokens), detokenizer.rest()]


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_of_real_text_add_up_to_what_follows_the_prompt(tokenizer, skip):
    for seed in range(300):
        rng = random.Random(seed)
        start = "a" + "".join(rng.choices(WORDS, k=rng.randrange(4)))
        prompt = tokenizer.encode(start)
        tokens = [token for word in rng.choices(WORDS, k=12) for token in tokenizer.encode(word)]
        expected = tokenizer.decode(prompt + tokens, skip).removeprefix(tokenizer.decode(prompt, skip))
        *given, rest = pieces(tokenizer, prompt, tokens, skip)
        assert ("".join(given), rest) == (expected, ""), seed


def test_pieces_of_arbitrary_bytes_add_up_to_the_whole(kinds):
    tokenizer = kinds["byte-level"]
    every = range(tokenizer.eos_token + 3)
    broken = [token for token in every if tokenizer.token_text(token).startswith("bytes:")]
    for seed in range(300):
        tokens = random.Random(seed).choices(broken if seed % 2 else every, k=100)
        assert "".join(pieces(tokenizer, [], tokens)) == tokenizer.decode(tokens, True), seed


def test_stray_bytes_cost_no_other_text(tokenizer):
    """Byte fallback spoils a whole run of bytes for one bad one, and a stream cannot take back what it has sent."""

    def ascii_of(text):
        return text.encode("ascii", "ignore")

    every = [token for token in range(tokenizer.eos_token + 3) if token >= 128]
    for seed in range(200):
        tokens = random.Random(seed).choices(every, k=60)
        assert ascii_of("".join(pieces(tokenizer, [], tokens))) == ascii_of(tokenizer.decode(tokens, True)), seed


def test_a_long_run_of_tokens_that_all_end_inside_a_character_flows_and_loses_nothing(load):
    vocabulary = {"Ã": 0, "©Ã": 1, "©": 2}  # é is the bytes Ã©.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    given = pieces(load(backend), [], [0, *[1] * 99, 2])
    assert "".join(given) == "é" * 100
    assert any(given[:50])


def test_a_prompt_that_ends_inside_a_character_does_not_spoil_the_reply(tokenizer):
    (first_byte,) = (token for token in range(256) if tokenizer.token_bytes(token) == b"\xf0")
    reply = "".join(pieces(tokenizer, [*tokenizer.encode("a"), first_byte], tokenizer.encode("世界")))
    assert reply.strip() == "世界"


@pytest.mark.parametrize("ending", ["\ufffd", "\ufffd\ufffd", "\ufffd</s>"])
def test_a_leading_space_survives_a_prompt_that_ends_in_a_replacement_character(tokenizer, ending):
    reply = tokenizer.encode("a cat")[len(tokenizer.encode("a")) :]
    assert "".join(pieces(tokenizer, tokenizer.encode(f"the{ending}"), reply)) == " cat"
