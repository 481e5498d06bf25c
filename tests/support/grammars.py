"""The set of texts that a grammar allows, over a vocabulary of single bytes and whole markers."""

import random

import numpy as np

from core.grammar.masks import Masks
from core.messages import Vocabulary
from tests.support import chat
from tests.support.chat import TOOL_FORMATS

# Grammars enforce nested values as JSON, so their strings must have double quotes.
WRITERS = chat.WRITERS | {"pythonic": lambda calls: chat.pythonic(calls).replace("'", '"')}
END = 256
# Whole markers let a random walk find its way out of free text.
ENDS = ["</｜DSML｜parameter>", "\n</parameter>", "</parameter>", "</arg_value>", '<|"|>']  # noqa: RUF001
RESERVED = {name: each for name, each in TOOL_FORMATS.items() if each.opening_is_reserved}
MARKERS = ["<think>", "</think>", "<channel|>", *ENDS, *sorted({each.opening for each in RESERVED.values()})]
TOKENS = [*(bytes([byte]) for byte in range(256)), b"<end>", *(each.encode() for each in MARKERS)]
WEIGHTS = np.array([30 if each in b'"]},' or len(each) > 1 else 1 if each.isascii() else 0.1 for each in TOKENS])


class Language:
    masks = Masks(Vocabulary(TOKENS, [END], [END]))

    def __init__(self, grammar):
        self.compiled = self.masks.compile(grammar).result()

    def allowed(self):
        return np.unpackbits(self.masks.bitmasks([0], [[]])[0, 0], bitorder="little")[: len(TOKENS)]

    def samples(self, count=10):
        for seed in range(count):
            rng, text = random.Random(seed), b""
            self.masks.start(0, self.compiled)
            while (token := rng.choices(range(len(TOKENS)), self.allowed() * WEIGHTS)[0]) != END:
                assert self.masks.advance(0, [token]) is None
                text += TOKENS[token]
            yield text.decode()

    def __contains__(self, text):
        self.masks.start(0, self.compiled)
        return all(self.allowed()[token] and not self.masks.advance(0, [token]) for token in [*text.encode(), END])
