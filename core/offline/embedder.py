"""Runs an embedding model or a cross-encoder in this process, for `Engine.embed` and `Engine.rerank`."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from core.engine.worker.pooling_loop import PoolingLoop
from core.engine.worker.startup.build import build_pooling
from core.errors import CoreError, RequestError
from core.messages import Request
from core.messages.sampling_params import token_ids
from core.plan import Plan
from core.text.embedding import EmbeddingFrontend, Vectors

_TOKENIZED_AT_ONCE = 1024


class Embedder:
    """Loads a model that does not generate, and computes whole lists of inputs. `Engine` documents the methods."""

    def __init__(self, plan: Plan, frontend: EmbeddingFrontend) -> None:
        self._frontend = frontend
        self._open_loop: PoolingLoop | None = build_pooling(plan)
        self._mid_step = False

    @property
    def _loop(self) -> PoolingLoop:
        if self._open_loop is None:
            raise CoreError("this engine has been shut down")
        return self._open_loop

    def close(self) -> None:
        self._open_loop = None

    def embed(self, inputs: Sequence[Any], dimensions: int | None, prompt_name: str | None, truncate: bool) -> Vectors:
        if isinstance(inputs, str):
            raise RequestError("embed takes a list of inputs; put this one in a list", "inputs")

        def tokenize(first: int) -> list[Request]:
            part = enumerate(inputs[first : first + _TOKENIZED_AT_ONCE], first)
            given = [each if isinstance(each, str) else list(token_ids(each, f"inputs[{n}]")) for n, each in part]
            return self._frontend.embed(given, prompt_name, -1 if truncate else None, "inputs", first)

        if len(inputs) <= _TOKENIZED_AT_ONCE:
            return self._frontend.vectors(self._run([tokenize(0)]), dimensions)
        # The tokenizer releases the GIL, so it prepares the later inputs while the model runs the earlier ones.
        thread = ThreadPoolExecutor(1)
        try:
            batches = thread.map(tokenize, range(0, len(inputs), _TOKENIZED_AT_ONCE))
            return self._frontend.vectors(self._run(batches), dimensions)
        finally:
            thread.shutdown(cancel_futures=True)

    def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> Vectors:
        return self._frontend.scores(self._run([self._frontend.rerank(query, documents, -1 if truncate else None)]))

    def _run(self, batches: Iterable[list[Request]]) -> list[bytes]:
        """Compute each batch as it comes, and return the results of all the requests, in order."""
        results: dict[int, bytes] = {}
        try:
            for batch in batches:
                results |= dict.fromkeys((each.id for each in batch), b"")
                # Steps of similar lengths waste the least of an attention kernel's tiles and calls.
                for request in sorted(batch, key=lambda each: len(each.prompt), reverse=True):
                    self._loop.add(request)
                while not self._loop.idle:
                    self._step(results)
        except BaseException:
            for request_id in results:
                self._loop.abort(request_id)
            raise
        return list(results.values())

    def _step(self, results: dict[int, bytes]) -> None:
        if self._mid_step:
            raise CoreError("this engine was interrupted in the middle of a step; make a new one")
        self._mid_step = True
        output = self._loop.step()
        self._mid_step = False
        for request_id, details in output.details.items() if output else ():
            if details.failure:
                raise CoreError(f"input {list(results).index(request_id)} failed: {details.failure}")
            results[request_id] = details.embedding
