"""`Job`: the sequences of one HTTP request, and the means for its response to wait for their output."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from core.errors import RequestError
from core.text.generation import Generation, Output
from core.utils.logs import REQUEST_ID

_MAX_UPDATE_TOKENS = 2048
"""An update ends once it has this many tokens, since formatting it holds the event loop."""


class Job:
    """The sequences of one HTTP request: a `Generation` for each prompt and sample, and its `rid` in `names`."""

    def __init__(
        self, generations: Sequence[Generation], names: Sequence[str], streaming: bool, arrived: float
    ) -> None:
        self.generations = generations
        self.names = names
        self.streaming = streaming
        self.arrived = arrived
        self.request_id = REQUEST_ID.get()
        """The `X-Request-Id`, for log entries that other tasks write about this job."""
        self._is_accepted = False
        self._decided = asyncio.Event()
        self._changed = asyncio.Event()
        self._failure: RequestError | None = None

    @property
    def request_ids(self) -> list[int]:
        """The ids by which the engine knows the sequences."""
        return [each.request.id for each in self.generations]

    def wake(self, failure: RequestError | None = None) -> None:
        """Tell the reader of `updates` that there is new output, or make it raise `failure`."""
        self._failure = failure or self._failure
        self._changed.set()
        if failure:
            self._decided.set()

    def accept(self) -> None:
        """Record that the job has a place in the queue, and can no longer be refused."""
        self._is_accepted = True
        self._decided.set()

    async def wait_until_accepted(self) -> None:
        """Wait for `accept`, or raise the job's failure if that comes first.

        A job that depends on another worker is accepted only by its first output, so that it can still fail with a 503.
        """
        if self.generations[0].request.handoff:
            while not (self._failure or any(each.has_new_output for each in self.generations)):
                self._changed.clear()
                await self._changed.wait()
            if self._failure:
                raise self._failure
            return
        await self._decided.wait()
        if self._failure and not self._is_accepted:
            raise self._failure

    async def updates(self) -> AsyncIterator[list[tuple[int, Output]]]:
        """Yield lists of (sequence index, new output) until every sequence has finished.

        Nothing is queued for a slow reader: it gets fewer, larger updates.
        """
        unfinished = len(self.generations)
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            if self._failure:
                raise self._failure
            ready = [
                (index, each)
                for index, each in enumerate(self.generations)
                if each.has_new_output and (self.streaming or each.finished)
            ]
            update: list[tuple[int, Output]] = []
            tokens = 0
            for index, generation in ready:
                if tokens >= _MAX_UPDATE_TOKENS:
                    yield update
                    update, tokens = [], 0
                    await asyncio.sleep(0)
                update.append((index, output := generation.take()))
                tokens += len(output.token_ids) + len(output.prompt_logprobs)
                unfinished -= output.finish_reason is not None
            if update:
                yield update

    async def outputs(self) -> list[Output]:
        """Wait for every sequence of a non-streaming job to finish, and return the outputs in order."""
        finished = {index: output async for update in self.updates() for index, output in update}
        return [finished[index] for index in range(len(finished))]
