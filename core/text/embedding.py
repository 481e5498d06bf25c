"""Prepares the inputs of an embedding model or a cross-encoder as sentence-transformers does, and reads its vectors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.api.models import Pooling
from core.errors import RequestError, context_overflow
from core.messages import Details, Request
from core.messages.sampling_params import SamplingParams
from core.plan import Plan
from core.text.generation import Generation
from core.text.tokenizer import Tokenizer

Vectors = NDArray[np.float32]

_NO_SAMPLING = SamplingParams()
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_TOKENIZED_WHOLE = 2**16
"""A text of more characters than this is tokenized only as far as the context could reach."""
_BATCH_CHARACTERS = 2**18


class PooledText(Generation):
    """The frontend's state for one input of an embedding model or a cross-encoder: the vector that it waits for."""

    def __init__(self, request: Request) -> None:
        super().__init__(request, tokenizer=None)
        self.vector = b""

    def add(
        self, tokens: list[int], details: Details | None, weight_version: str | None = None, draft_tokens: int = 0
    ) -> None:
        self.vector = details.embedding if details else b""
        super().add(tokens, details, weight_version)


class EmbeddingFrontend:
    """Turns texts into validated engine requests for one model that does not generate."""

    def __init__(
        self, plan: Plan, pooling: Pooling, tokenizer: Callable[[], Tokenizer], ids: Iterator[int], truncates: bool
    ) -> None:
        """`tokenizer` raises if there is none. With `truncates`, every input is cut to fit the context."""
        self.pooling = pooling
        self.dimensions = 1 if pooling.scores else plan.model.hidden_size * len(pooling.modes)
        self._context_length = plan.context_length
        self._vocab_size = plan.model.vocab_size
        self._tokenizer = tokenizer
        self._ids = ids
        self._truncates = truncates

    def check_embeds(self, dimensions: int | None) -> None:
        """Raise a `RequestError` unless the model gives embeddings, which can be cut to this many dimensions."""
        if self.pooling.scores:
            raise RequestError("this model is a cross-encoder, which reranks documents but gives no embeddings")
        if dimensions is not None and not (isinstance(dimensions, int) and 1 <= dimensions <= self.dimensions):
            raise RequestError(f"dimensions is {dimensions!r}; it must be from 1 to {self.dimensions}", "dimensions")

    def check_texts(self, query: Any, documents: Any) -> None:
        """Raise a `RequestError` unless these are a text and a list of texts."""
        if not isinstance(query, str):
            raise RequestError("query must be a text", "query")
        if isinstance(documents, str) or not all(isinstance(each, str) for each in documents):
            raise RequestError("documents must be a list of texts", "documents")

    def embed(
        self,
        inputs: Sequence[str | list[int]],
        prompt_name: str | None = None,
        truncate_to: int | None = None,
        param: str = "input",
        first: int = 0,
    ) -> list[Request]:
        """Return a request for each text or list of token ids. Token ids get no prompt and no special tokens.

        `truncate_to` is the most tokens to keep of each, or -1 for the context length. An error names the input as an
        element of `param`, counted from `first`.
        """
        prompt, (limit, truncates) = self._prompt(prompt_name), self._limit(truncate_to)
        texts = [prompt + each for each in inputs if isinstance(each, str)]
        tokenized = self._tokenize(texts, param)
        before, after = self._tokenizer().frame(1).pieces if texts else ([], [])
        requests = []
        for index, given in enumerate(inputs, first):
            if isinstance(given, str):
                own = next(tokenized)
                tokens = before + (own[: self._room(limit, before, after)] if truncates else own) + after
            else:
                tokens = given[:limit] if truncates else given
                if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
                    raise RequestError(f"{param}[{index}] has a token id outside 0 to {self._vocab_size - 1}", param)
            requests.append(self._request(tokens, 0, param, index))
        return requests

    def rerank(self, query: str, documents: Sequence[str], truncate_to: int | None = None) -> list[Request]:
        """Return the requests from whose vectors `scores` computes each document's relevance to the query."""
        if not self.pooling.scores:
            of_query, of_documents = (
                next((name for name in names if name in self.pooling.prompts), None)
                for names in (["query"], _DOCUMENT_PROMPTS)
            )
            asked = self.embed([query], of_query, truncate_to, "query")
            return asked + self.embed(documents, of_documents, truncate_to, "documents")
        frame, (limit, truncates) = self._tokenizer().frame(2), self._limit(truncate_to)
        before, between, after = frame.pieces
        (whole_query,), requests = self._tokenize([self._prompt(None) + query], "query"), []
        for index, document in enumerate(self._tokenize(documents, "documents")):
            pair = whole_query, document
            left, right = _cut_longest_first(*pair, self._room(limit, *frame.pieces)) if truncates else pair
            second = 0 if frame.second_segment is None else len(before) + len(left) + frame.second_segment
            requests.append(self._request(before + left + between + right + after, second, "documents", index))
        return requests

    def vectors(self, results: Sequence[bytes], dimensions: int | None = None) -> Vectors:
        """Stack the engine's results. Embeddings of unit length still have it after they are cut to `dimensions`."""
        whole = np.frombuffer(bytearray().join(results), np.float32).reshape(-1, self.dimensions)
        if dimensions in (None, self.dimensions):
            return whole
        return _unit(whole[:, :dimensions]) if self.pooling.normalize else whole[:, :dimensions].copy()

    def scores(self, results: Sequence[bytes]) -> Vectors:
        """Return the documents' scores: a cross-encoder's own, or else the cosine similarities with the query."""
        if self.pooling.scores:
            return self.vectors(results)[:, 0]
        embeddings = _unit(self.vectors(results))
        similarities: Vectors = embeddings[1:] @ embeddings[0]
        return similarities

    def _prompt(self, name: str | None) -> str:
        prompts, name = self.pooling.prompts, self.pooling.default_prompt if name is None else name
        if name is not None and name not in prompts:
            known = f"has {', '.join(map(repr, prompts))}" if prompts else "has no prompts"
            raise RequestError(f"prompt_name is {name!r}, but this model {known}", "prompt_name")
        return "" if name is None else prompts[name]

    def _limit(self, truncate_to: int | None) -> tuple[int, bool]:
        """Return the most tokens that an input may have, and whether a longer one is cut."""
        if truncate_to is None or truncate_to == -1:
            return self._context_length, self._truncates or truncate_to == -1
        if not 1 <= truncate_to <= self._context_length:
            message = f"truncate_prompt_tokens is {truncate_to}; it must be -1, or from 1 to {self._context_length}"
            raise RequestError(message, "truncate_prompt_tokens")
        return truncate_to, True

    def _room(self, limit: int, *special: list[int]) -> int:
        if (room := limit - sum(map(len, special))) < 0:
            raise RequestError(f"a limit of {limit} tokens does not hold the model's special tokens")
        return room

    def _tokenize(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        """Tokenize texts without special tokens. Of one that is far too long, only a start that is too long is read.

        It goes a few texts at a time, so that a refusal or a disconnect need not wait for the rest.
        """
        encode = self._tokenizer().encode_batch
        for batch in _batches([each.lower() for each in texts] if self.pooling.lowercase else texts):
            for text, tokens in zip(batch, encode([each[:_TOKENIZED_WHOLE] for each in batch], param), strict=True):
                read = _TOKENIZED_WHOLE
                while read < len(text) and len(tokens) <= 2 * self._context_length:
                    (tokens,) = encode([text[: (read := 4 * read)]], param)
                yield tokens

    def _request(self, tokens: list[int], second_segment: int, param: str, index: int) -> Request:
        if not 0 < (count := len(tokens)) <= self._context_length:
            name = param if param == "query" else f"{param}[{index}]"
            if not count:
                raise RequestError(f"{name} is empty", param)
            size = f"{count} tokens" if count <= 2 * self._context_length else "over twice as many"
            paired = " with the query" * self.pooling.scores
            hint = "to cut it, ask for truncation or use --allow-auto-truncate"
            raise context_overflow(self._context_length, f"{name} has {size}{paired}; {hint}", param)
        return Request(next(self._ids), tokens, _NO_SAMPLING, 1, [], second_segment=second_segment)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _cut_longest_first(left: list[int], right: list[int], room: int) -> tuple[list[int], list[int]]:
    """Cut a pair to `room` tokens in all, as transformers' `longest_first` does: the shorter keeps up to half."""
    kept = min(len(left), len(right), room // 2)
    return (left[:kept], right[: room - kept]) if len(left) <= len(right) else (left[: room - kept], right[:kept])


def _unit(vectors: Vectors) -> Vectors:
    scaled: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return scaled
