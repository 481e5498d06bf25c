"""The routes of embedding models and cross-encoders: OpenAI's `/v1/embeddings`, and reranking in two dialects."""

import base64
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from core import messages
from core.errors import RequestError
from core.server.client.limits import MAX_PROMPT_CHARACTERS, Label, check_characters, check_sequence_count
from core.server.client.service import Service, off_loop, service_of, split_prompts
from core.server.client.submission import Submission
from core.server.protocols.http import JobResponse
from core.server.protocols.parsing import Unimplemented, parse, read_object
from core.server.protocols.sampling_fields import Priority
from core.server.protocols.writer import LazyArray
from core.text.embedding import Vectors

router = APIRouter()

_UNIMPLEMENTED: Unimplemented = {
    "add_special_tokens": (True,),
    "instruct": ("",),
    **dict.fromkeys(["messages", "lora_path", "normalize", "embed_dtype", "max_tokens_per_doc", "rank_fields"], ()),
}


class _Body(Struct, kw_only=True):
    """The request fields that embeddings and reranking have in common."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    """The most tokens to keep of each input, or -1 for the context length."""
    rid: Label | None = None
    priority: Priority | None = None


class EmbeddingsBody(_Body, kw_only=True):
    """The body of an embeddings request."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    """The name of one of the checkpoint's prompts, such as `query`, to put before each text."""


class RerankBody(_Body, kw_only=True):
    """The body of a rerank request."""

    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True


class _Inputs:
    """The inputs of one HTTP request, from their tokenizing to the response."""

    def __init__(self, service: Service) -> None:
        """Create this before reading the request body, so that a full server rejects the request cheaply."""
        self.service, self.frontend = service, service.frontend.embedding
        self._submission = Submission(service, generates=False)

    async def add(self, body: _Body, count: int, size: int, tokenize: Callable[[], list[messages.Request]]) -> None:
        """Tokenize and validate `count` inputs, which have `size` characters or tokens in all."""
        self.service.check_model(body.model)
        self._submission.check_capacity(count)
        self.name = body.rid or f"embd-{uuid.uuid4().hex}"
        self.texts = self._submission.add_pooled(await off_loop(size, tokenize), body.priority)

    @property
    def results(self) -> list[bytes]:
        return [each.vector for each in self.texts]

    @property
    def envelope(self) -> dict[str, Any]:
        tokens = sum(len(each.request.prompt) for each in self.texts)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": self.name, "model": self.service.model_name, "usage": usage}

    def respond(self, content: Callable[[], Any]) -> JobResponse:
        def whole(_: object) -> Any:
            if not all(self.results):
                raise RequestError("the request was aborted", status=503)
            return content()

        return JobResponse(self.service.dispatcher, self._submission.job([self.name] * len(self.texts), False), whole)


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    inputs = _Inputs(service_of(request))
    body, frontend = parse(await read_object(request), EmbeddingsBody, _UNIMPLEMENTED), inputs.frontend
    frontend.check_embeds(body.dimensions)
    given = split_prompts(body.input, "input")
    size = sum(map(len, given))
    await inputs.add(
        body, len(given), size, lambda: frontend.embed(given, body.prompt_name, body.truncate_prompt_tokens)
    )

    def item(numbered: tuple[int, Vectors]) -> dict[str, Any]:
        index, vector = numbered
        encoded = base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    def content() -> dict[str, Any]:
        vectors = frontend.vectors(inputs.results, body.dimensions)
        return {"object": "list", "data": LazyArray(list(enumerate(vectors)), item), **inputs.envelope}

    return inputs.respond(content)


@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    """Rank documents by their relevance to a query, and answer in SGLang's form."""

    def content(inputs: _Inputs, body: RerankBody) -> list[dict[str, Any]]:
        own = inputs.texts[-len(body.documents) :]
        return [
            {"index": index, "score": score, "meta_info": {"prompt_tokens": len(own[index].request.prompt)}}
            | ({"document": body.documents[index]} if body.return_documents else {})
            for index, score in _ranking(inputs, body)
        ]

    return await _rerank(request, content)


@router.post("/v2/rerank")
async def rerank_v2(request: Request) -> Response:
    """Rank documents by their relevance to a query, and answer in the form of Cohere, Jina and vLLM."""

    def content(inputs: _Inputs, body: RerankBody) -> dict[str, Any]:
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index, score in _ranking(inputs, body)
        ]
        return {"results": results, **inputs.envelope}

    return await _rerank(request, content)


async def _rerank(request: Request, content: Callable[[_Inputs, RerankBody], Any]) -> Response:
    inputs = _Inputs(service_of(request))
    body = parse(await read_object(request), RerankBody, _UNIMPLEMENTED)
    query, documents, limit = body.query, body.documents, body.truncate_prompt_tokens
    check_sequence_count(len(documents), "documents")
    queries = [query] * (len(documents) if inputs.frontend.pooling.scores else 1)  # A cross-encoder repeats it.
    size = check_characters([*queries, *documents], MAX_PROMPT_CHARACTERS, "documents")
    await inputs.add(body, len(documents), size, lambda: inputs.frontend.rerank(query, documents, limit))
    return inputs.respond(lambda: content(inputs, body))


def _ranking(inputs: _Inputs, body: RerankBody) -> list[tuple[int, float]]:
    """Return the index and score of each of the `top_n` documents, the most relevant first."""
    scores: list[float] = inputs.frontend.scores(inputs.results).tolist()
    return sorted(enumerate(scores), key=lambda each: -each[1])[: body.top_n]
