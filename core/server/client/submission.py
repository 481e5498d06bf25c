"""Builds a `Job` from the prompts of one HTTP request, without stalling other requests' streams."""

import asyncio
import time

from core.errors import RequestError
from core.messages import Request
from core.messages.sampling_params import SamplingParams, for_sample
from core.server.client import request_log
from core.server.client.handoffs.rooms import Bootstrap, hand_off
from core.server.client.job import Job
from core.server.client.limits import MAX_INPUT_SIZE, MAX_MEDIA_BYTES, MAX_TOP_LOGPROBS_IN_REPLY, check_sequence_count
from core.server.client.service import Service
from core.text.embedding import PooledText
from core.text.frontend import Prompt
from core.text.generation import Generation

_YIELD_AFTER_S = 0.005
"""How long a large batch may hold the event loop before it yields."""


class Submission:
    """Collects and validates the sequences of one HTTP request, until `job` turns them into a `Job`."""

    def __init__(self, service: Service, generates: bool = True) -> None:
        """Create this before reading the request body, so that a full server rejects the request cheaply."""
        if generates:
            service.frontend.check_generates()
        service.dispatcher.check_capacity(1)
        self._dispatcher = service.dispatcher
        self._frontend = service.frontend
        self._arrived = self._last_yield = time.monotonic()
        self._size = self._top_logprobs = 0
        self._role = service.plan.disaggregation
        self._adapters = service.adapter_loader.fingerprints
        self.generations: list[Generation] = []
        self.bootstrap = Bootstrap()
        """The router's fields, which a prefill or decode worker requires. A route that takes them sets this."""

    def check_capacity(self, sequences: int) -> None:
        """Reject a batch of this many sequences if it cannot be accepted. Call this before tokenizing it."""
        check_sequence_count(sequences)
        self._dispatcher.check_capacity(sequences)

    async def add(self, prompt: Prompt, params: SamplingParams, count: int, grammar: str | None) -> None:
        """Validate a prompt, and add `count` sequences that sample from it."""
        # Check for shutdown at each prompt: tokenizing a large batch can outlast the shutdown grace period.
        self._dispatcher.check_open()
        self._size += count * _input_size(prompt, params, grammar)
        if self._size > MAX_INPUT_SIZE:
            message = f"over all prompts and samples, the input is past the limit of {MAX_INPUT_SIZE:,} tokens"
            raise RequestError(f"{message} and parameter values; split the request", "n")
        if (media := sum(len(each.data) for each in prompt.media)) > MAX_MEDIA_BYTES:
            message = f"the attachments take {media >> 20:,} MiB once decoded; the limit is {MAX_MEDIA_BYTES >> 20} MiB"
            raise RequestError(message, "messages")
        if params.logprobs:
            params = self._reserve_top_logprobs(prompt, params, count * params.logprobs)
        for index in range(count):
            self.generations.append(self._frontend.start(prompt, for_sample(params, index), grammar))
            if time.monotonic() - self._last_yield > _YIELD_AFTER_S:
                await asyncio.sleep(0)
                self._last_yield = time.monotonic()

    def add_pooled(self, requests: list[Request], priority: int | None) -> list[PooledText]:
        """Add the inputs of an embedding model or a cross-encoder, which its frontend has validated."""
        if sum(len(each.prompt) for each in requests) > MAX_INPUT_SIZE:
            raise RequestError(f"the inputs are past the limit of {MAX_INPUT_SIZE:,} tokens; split the request")
        texts = self._frontend.pooled(requests, priority)
        self.generations += texts
        return texts

    def _reserve_top_logprobs(self, prompt: Prompt, params: SamplingParams, per_token: int) -> SamplingParams:
        """Count the top logprobs that a prompt's samples can generate. An unset `max_tokens` shrinks to fit them."""
        least = max(params.min_tokens, 1)
        room = max(self._frontend.context_length - len(prompt.tokens), least)
        affordable = (MAX_TOP_LOGPROBS_IN_REPLY - self._top_logprobs) // per_token
        if params.max_tokens is None and least <= affordable < room:
            params = params.varied(max_tokens=affordable)
        tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if tokens > affordable:
            message = "max_tokens times the top logprobs, over all prompts and samples, is past the limit"
            hint = "ask for fewer, or split the request"
            raise RequestError(f"{message} of {MAX_TOP_LOGPROBS_IN_REPLY:,}; {hint}", "max_tokens")
        self._top_logprobs += tokens * per_token
        return params

    def with_default_max_tokens(self, params: SamplingParams, tokens: list[int], default: int) -> SamplingParams:
        """If `max_tokens` is unset, set it to the route's `default`, reduced to fit the context."""
        most = max(1, params.min_tokens, min(default, self._frontend.context_length - len(tokens)))
        return params.varied(max_tokens=most) if params.max_tokens is None else params

    def job(self, names: list[str], streaming: bool) -> Job:
        """Log the request, and return its job. `names` holds the `rid` of each sequence."""
        if self._role:
            version = self._dispatcher.weights.settled_version
            self.generations[:] = hand_off(self.generations, self.bootstrap, self._role, self._adapters, version)
        job = Job(self.generations, names, streaming, self._arrived)
        request_log.arrived(job, self._frontend)
        return job


def _input_size(prompt: Prompt, params: SamplingParams, grammar: str | None) -> int:
    """Estimate one sequence's size in tokens and parameter values, to count against `MAX_INPUT_SIZE`."""
    num_top_logprobs = 0 if params.prompt_logprobs_from is None else params.logprobs or 0
    texts = sum(map(len, params.stop)) + len(grammar or "")
    return len(prompt.tokens) * (1 + num_top_logprobs) + len(params.logit_bias) + texts
