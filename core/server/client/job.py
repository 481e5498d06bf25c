import asyncio
from collections.abc import AsyncIterator, Sequence

from core.errors import RequestError
from core.text.generation import Generation, Output


class Job:
    """The generations of one HTTP request, each with the name that `/abort_request` knows it by."""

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
        self._failure = failure or self._failure
        self._changed.set()

    async def updates(self) -> AsyncIterator[list[tuple[int, Output]]]:
        """New output, by index. A reader that falls behind gets fewer and larger updates, not a queue."""
        unfinished = len(self.generations)
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            if self._failure:
                raise self._failure
            news = [
                (index, each.take())
                for index, each in enumerate(self.generations)
                if each.has_news and (self.streaming or each.finished)
            ]
            unfinished -= sum(output.finish_reason is not None for _, output in news)
            if news:
                yield news

    async def outputs(self) -> list[Output]:
        finished = {index: output async for news in self.updates() for index, output in news}
        return [finished[index] for index in range(len(finished))]
