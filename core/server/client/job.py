"""`Job`: the sequences of one HTTP request, and the means for its response to wait for their output."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from core.errors import RequestError
from core.text.generation import Generation, Output


class Job:
    """The sequences of one HTTP request: a `Generation` for each prompt and sample, and its `rid` in `names`."""

    def __init__(
        self, generations: Sequence[Generation], names: Sequence[str], streaming: bool, arrived: float
    ) -> None:
        self.generations = generations
        self.names = names
        self.streaming = streaming
        self.arrived = arrived
        self._changed = asyncio.Event()
        self._failure: RequestError | None = None

    def wake(self, failure: RequestError | None = None) -> None:
        """Tell the reader of `updates` that there is new output, or make it raise `failure`."""
        self._failure = failure or self._failure
        self._changed.set()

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
            update = [
                (index, each.take())
                for index, each in enumerate(self.generations)
                if each.has_new_output and (self.streaming or each.finished)
            ]
            unfinished -= sum(output.finish_reason is not None for _, output in update)
            if update:
                yield update

    async def outputs(self) -> list[Output]:
        """Wait for every sequence of a non-streaming job to finish, and return the outputs in order."""
        finished = {index: output async for update in self.updates() for index, output in update}
        return [finished[index] for index in range(len(finished))]
