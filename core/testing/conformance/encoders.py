"""The checks of an encoder's family: a tiny model's embeddings or scores, compared with those of transformers."""

import random
import string
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from core.embedded import Engine
from core.testing.conformance.cases.machine import Machine
from core.testing.models import plan_for, random_prompt
from core.testing.models.encoders import hidden_states, pair_logits, write_encoder
from core.testing.models.ranks import embed

_FLAGS = {"dtype": "float32", "context_length": 160, "chunked_prefill_size": 160, "max_running_requests": 4}


class TinyEncoder:
    """A tiny encoder's checkpoint, the transformers model that wrote it, and the checks that compare core with that."""

    def __init__(self, folder: Path, config: Mapping[str, Any], device: str) -> None:
        self._folder, self._device = folder, device
        self.oracle = write_encoder(folder, config)
        self._scores = type(self.oracle).__name__.endswith("ForSequenceClassification")

    def checks(self, machine: Machine) -> Iterator[tuple[str, Callable[[], None]]]:
        yield "alone", lambda: self._compare([21])
        yield "packed", lambda: self._compare([1, 5, 140, 16, 16, 17, 2, 70])
        if not self._scores:
            yield "on two CPU ranks", self._on_two_ranks

    def _compare(self, lengths: list[int]) -> None:
        engine = Engine(self._folder, device=self._device, **_FLAGS)
        if self._scores:
            query, *documents = ("".join(random.Random(n).choices(string.ascii_letters, k=n)) for n in [9, *lengths])
            expected = pair_logits(self.oracle, self._folder, query, documents).sigmoid()
            torch.testing.assert_close(torch.from_numpy(engine.rerank(query, documents)), expected, atol=1e-4, rtol=0)
        else:
            inputs = self._inputs(lengths)
            self._assert_means(inputs, engine.embed(inputs))

    def _on_two_ranks(self) -> None:
        inputs = self._inputs([19, 3])
        self._assert_means(inputs, embed(plan_for(self._folder, tp_size=2, **_FLAGS), inputs))

    def _inputs(self, lengths: list[int]) -> list[list[int]]:
        """Return random token ids, but never the padding token, to which RoBERTa gives no position."""
        padding = getattr(self.oracle.config, "pad_token_id", None)
        return [[abs(token - (token == padding)) or 1 for token in random_prompt(length)] for length in lengths]

    def _assert_means(self, inputs: list[list[int]], embeddings: Any) -> None:
        expected = torch.stack([hidden_states(self.oracle, each).mean(dim=0) for each in inputs])
        torch.testing.assert_close(torch.from_numpy(embeddings), expected, atol=1e-4, rtol=0)
