"""The soak test's requests, and how their replies are checked."""

import json
import random
from dataclasses import dataclass
from typing import Any

import torch
from serving import ALPHABET

CONTEXT, END = 256, len(ALPHABET)
SAMPLING = [
    *[{"temperature": 0}] * 5,
    {"temperature": 0, "frequency_penalty": 0.5},
    {"temperature": 0, "stop": ["a", "ZY"]},
    {"temperature": 0.8, "top_k": 4},
]
MALFORMED = [
    ("/generate", b'{"text": "cut short'),
    ("/generate", b'{"input_ids": [1, 99999]}'),
    ("/generate", b'{"text": "a", "sampling_params": {"temperature": -1}}'),
    ("/v1/completions", b"\xff\xfe"),
    ("/v1/completions", b'{"prompt": ""}'),
    ("/v1/completions", json.dumps({"prompt": "a" * (CONTEXT + 1), "stream": True}).encode()),
    ("/v1/chat/completions", b'{"messages": [{"role": 7}]}'),
    ("/v1/chat/completions", b"[" * 5000),
]


@dataclass(frozen=True, eq=False)
class Case:
    route: str
    prompt: str
    max_tokens: int
    sampling: dict[str, Any]
    seed: int

    def body(self, **extras: Any) -> dict[str, Any]:
        if self.route == "/generate":
            sampling = self.sampling | {"max_new_tokens": self.max_tokens, "sampling_seed": self.seed}
            scoring = {"return_logprob": True, "logprob_start_len": 0} if self.seed % 8 == 0 else {}
            return {"text": self.prompt, "sampling_params": sampling} | scoring | extras
        messages = [{"role": "user", "content": self.prompt}]
        given = {"messages": messages} if "chat" in self.route else {"prompt": self.prompt}
        return given | self.sampling | {"max_tokens": self.max_tokens, "seed": self.seed} | extras

    @torch.inference_mode()
    def shortfall(self, text: str, reference: torch.nn.Module) -> float:
        """Return the most that any token's logit falls below the best (or the top k), according to transformers."""
        if len(text) > self.max_tokens:
            return float("inf")
        # The text does not show what ended it, so try EOS and each stop string.
        endings = [[END], *map(_tokens, self.sampling.get("stop", []))] if len(text) < self.max_tokens else [[]]
        return min(self._shortfall(_tokens(text) + ending, reference) for ending in endings)

    def _shortfall(self, tokens: list[int], reference: torch.nn.Module) -> float:
        logits = reference(torch.tensor([_tokens(self.prompt) + tokens[:-1]])).logits[0, -len(tokens) :]
        chosen = torch.nn.functional.one_hot(torch.tensor(tokens), END + 1)
        logits = logits - self.sampling.get("frequency_penalty", 0) * (chosen.cumsum(0) - chosen)
        least = logits.topk(self.sampling.get("top_k", 1)).values[:, -1]
        return float((least - logits[chosen.bool()]).max())


def make_cases(count: int) -> list[Case]:
    """Generate `count` random requests. Most prompts share a prefix with others, to exercise the prefix cache."""
    rng = random.Random(0)
    stems = ["".join(rng.choices(ALPHABET, k=120)) for _ in range(12)]
    return [
        Case(
            route=rng.choice(["/generate", "/v1/completions", "/v1/chat/completions"]),
            prompt=rng.choice(stems)[: rng.randrange(120)] + "".join(rng.choices(ALPHABET, k=rng.randint(1, 20))),
            max_tokens=rng.choice([1, 4, 8, 16, 32, 64]),
            sampling=rng.choice(SAMPLING),
            seed=seed,
        )
        for seed in range(count)
    ]


def text_of(replies: list[dict[str, Any]]) -> str:
    """Return the generated text of a non-streaming response, or of a stream's events."""
    if errors := [each["error"] for each in replies if "error" in each]:
        raise ValueError(errors[0])
    if "meta_info" in replies[-1]:
        return replies[-1]["text"]
    choices = [choice for each in replies for choice in each["choices"]]
    return "".join(
        each.get("text") or each.get("delta", each.get("message", {})).get("content") or "" for each in choices
    )


def _tokens(text: str) -> list[int]:
    return list(map(ALPHABET.index, text))
