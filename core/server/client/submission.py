"""From the prompts of one HTTP request to its job, without keeping other requests' streams waiting."""

import asyncio
import time

from core.errors import RequestError
from core.messages.sampling_params import SamplingParams
from core.server.client import request_log
from core.server.client.job import Job
from core.server.client.limits import MAX_INPUT_SIZE, check_sequence_count
from core.server.client.service import Service
from core.text.frontend import Prompt
from core.text.generation import Generation

_TURN_S = 0.005


class Submission:
    def __init__(self, service: Service) -> None:
        """Made before the body is read, so that a server with no room refuses at no cost."""
        service.dispatcher.check_room(1)
        self._dispatcher = service.dispatcher
        self._frontend = service.frontend
        self._arrived = self._turn_began = time.monotonic()
        self._size = 0
        self.generations: list[Generation] = []

    def expect(self, sequences: int) -> None:
        """Refuses a batch that has no room before it is tokenized."""
        check_sequence_count(sequences)
        self._dispatcher.check_room(sequences)

    async def add(self, prompt: Prompt, params: SamplingParams, count: int, grammar: str | None) -> None:
        self._dispatcher.check_open()  # The rest of a batch can take longer to tokenize than a server has to stop.
        self._size += count * _input_size(prompt, params, grammar)
        if self._size > MAX_INPUT_SIZE:
            message = f"over all prompts and samples, the input is past the limit of {MAX_INPUT_SIZE:,} tokens"
            raise RequestError(f"{message} and parameter values; split the request", "n")
        for index in range(count):
            # Under one seed they would all be the same, so each takes the next.
            own = params.varied(seed=(params.seed + index) % 2**63) if params.seed is not None else params
            self.generations.append(self._frontend.start(prompt, own, grammar))
            if time.monotonic() - self._turn_began > _TURN_S:
                await asyncio.sleep(0)
                self._turn_began = time.monotonic()

    def fitted(self, params: SamplingParams, tokens: list[int], default: int) -> SamplingParams:
        """A route's default length shrinks to fit the context."""
        room = self._frontend.context_length - len(tokens)
        return params.varied(max_tokens=max(1, min(default, room))) if params.max_tokens is None else params

    def job(self, names: list[str], streaming: bool) -> Job:
        job = Job(self.generations, names, streaming, self._arrived)
        request_log.arrived(job, self._frontend)
        return job


def _input_size(prompt: Prompt, params: SamplingParams, grammar: str | None) -> int:
    top_logprobs = 0 if params.prompt_logprobs_from is None else params.logprobs or 0
    texts = sum(map(len, params.stop)) + len(grammar or "")
    return len(prompt.tokens) * (1 + top_logprobs) + len(params.logit_bias) + texts
