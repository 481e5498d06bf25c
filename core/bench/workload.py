"""Generates a benchmark's requests and their arrival times. A seed gives the same requests for every server."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

Api = Literal["completions", "chat"]

# Words for chat prompts. Each is one token in common vocabularies.
_WORDS = """about after again air also back because before best big book call change city come could day down each early
end even every eye face fact find first form give good great group hand head help high home house just keep kind know
land large last later life light line little long look make many might more most move much name near need never new next
night number old open other over own part people place play point public right room same say school see seem set show
side small sound state still study such take tell thing think time turn under use very want water way well where word
work world write year young""".split()  # noqa: SIM905
_SPECIAL_FRACTION = 0.01
"""The fraction of token ids, from 0 up, that prompts avoid: many vocabularies begin with special tokens."""


@dataclass(frozen=True, slots=True)
class Request:
    arrival: float
    """When to send the request, in seconds after the start of the run."""
    body: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """A synthetic workload: the number of requests, their lengths, their concurrency and their arrival rate."""

    requests: int
    concurrency: int
    input_tokens: tuple[int, int]
    """The minimum and maximum prompt length, not counting the shared prefix."""
    output_tokens: tuple[int, int]
    shared_prefix: int = 0
    rate: float | None = None
    """Mean requests per second, with Poisson arrivals. If None, a request starts as soon as concurrency allows."""
    api: Api = "completions"
    vocabulary: int = 30_000
    ignore_eos: bool = True

    def draw(self, model: str, seed: str) -> Iterator[Request]:
        """Generate the workload's requests, with random prompts that depend only on `seed`."""
        rng, arrival = random.Random(seed), 0.0
        shared = self._tokens(rng, self.shared_prefix)
        common = {"model": model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        common |= {"ignore_eos": True} if self.ignore_eos else {}
        for _ in range(self.requests):
            tokens = shared + self._tokens(rng, rng.randint(*self.input_tokens))
            yield Request(arrival, common | self._prompt(tokens) | {"max_tokens": rng.randint(*self.output_tokens)})
            gap = rng.expovariate(1)  # Drawn even without a rate, so that setting a rate changes no prompt.
            arrival += gap / self.rate if self.rate else 0

    def _tokens(self, rng: random.Random, count: int) -> list[Any]:
        ids = range(int(self.vocabulary * _SPECIAL_FRACTION), self.vocabulary)
        return rng.choices(_WORDS, k=count) if self.api == "chat" else rng.choices(ids, k=count)

    def _prompt(self, tokens: list[Any]) -> dict[str, Any]:
        if self.api == "chat":
            return {"messages": [{"role": "user", "content": " ".join(tokens)}]}
        return {"prompt": tokens}
