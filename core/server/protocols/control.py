"""The routes that do not generate: health, metrics, model and server info, cache flush, abort and tokenization."""

import asyncio
import time
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from core.errors import RequestError
from core.planning.explain.report import to_json
from core.planning.settings import DEFAULT_SWA_RATIO
from core.server.client.handoffs.prefill import PrefillHandoffs
from core.server.client.limits import MAX_TOKENIZE_CHARACTERS, check_characters, check_sequence_count
from core.server.client.metrics import exposition
from core.server.client.service import Service, off_loop, service_of, split_prompts
from core.server.protocols.chat_request import ChatRequest
from core.server.protocols.http import LazyResponse, json_response
from core.server.protocols.parsing import decode_object, parse, read_body, read_object
from core.server.protocols.writer import LazyArray
from core.utils.version import __version__

router = APIRouter()

_FLUSH_RETRY_S = 0.05


class AbortBody(msgspec.Struct):
    rid: str = ""
    abort_all: bool = False


class TokenizeBody(msgspec.Struct):
    prompt: str | list[str] | None = None
    messages: list[dict[str, Any]] | None = None
    """A conversation, in place of `prompt`. The body's other fields are then those of a chat request."""
    model: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(msgspec.Struct):
    tokens: list[Any]
    model: str | None = None
    skip_special_tokens: bool = True


@router.get("/health")
@router.get("/health_generate", include_in_schema=False)
@router.head("/health", include_in_schema=False)  # Some health checkers use HEAD.
async def health(request: Request) -> Response:
    """Return 503 while the server is loading or draining, or can answer nothing, and otherwise 200."""
    dispatcher = service_of(request).dispatcher
    dispatcher.check_open()
    dispatcher.weights.check_health()
    dispatcher.in_flight.health.check()
    return Response()


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(request: Request) -> Response:
    """Like `/health`, but also 503 while requests are refused because a trainer has released the memory."""
    service_of(request).dispatcher.weights.check_usable()
    return await health(request)


@router.get("/live")
@router.get("/liveness", include_in_schema=False)
@router.head("/live", include_in_schema=False)
async def live() -> Response:
    """Return 200, even while the server is loading or draining. If its engine dies or is stuck, it exits by itself."""
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = service_of(request)
    families = service.dispatcher.metrics.families(
        service.model_name,
        service.all_kv_tokens,
        service.drafts_per_step,
        service.all_state_slots,
        service.all_host_tokens,
        service.plan.disaggregation.mode if service.plan.disaggregation else "unified",
    )
    of_routes = request.app.state.traffic.families(service.model_name)
    return Response(exposition([*families, *of_routes]), media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/v1/models")
async def models(request: Request) -> Response:
    return json_response({"object": "list", "data": list(_model_cards(service_of(request)).values())})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    service = service_of(request)
    return json_response(_model_cards(service)[service.check_model(name)])


@router.get("/model_info")
@router.get("/get_model_info", include_in_schema=False)
async def model_info(request: Request) -> Response:
    service = service_of(request)
    settings, config = service.planning.settings, service.plan.model.config
    inputs = {tower.kind for tower in service.plan.towers}
    return json_response(
        {
            "model_path": settings.model_path,
            "served_model_name": service.model_name,
            "tokenizer_path": settings.tokenizer_path or settings.model_path,
            "is_generation": service.plan.model.pooling is None,
            "model_type": config.get("model_type"),
            "architectures": [service.plan.model.architecture],
            "weight_version": service.dispatcher.weights.version,
            "load_format": settings.load_format,
            "tool_call_parser": service.frontend.dialect.tool_call_parser,
            "reasoning_parser": service.frontend.dialect.reasoning_parser,
            "preferred_sampling_params": service.frontend.chat_defaults,
            "has_image_understanding": "image" in inputs,
            "has_audio_understanding": "audio" in inputs,
        }
    )


@router.get("/get_weight_version")
@router.get("/weight_version", include_in_schema=False)
async def weight_version(request: Request) -> Response:
    return json_response({"weight_version": service_of(request).dispatcher.weights.version})


@router.get("/server_info")
@router.get("/get_server_info", include_in_schema=False)
async def server_info(request: Request) -> Response:
    """Return the server's settings, with the values that planning resolved, and the plan."""
    service = service_of(request)
    plan = service.plan
    resolved: dict[str, Any] = {
        "served_model_name": service.model_name,
        "dtype": plan.dtype,
        "context_length": plan.context_length,
        "page_size": plan.kv.page_size,
        "kv_cache_dtype": plan.kv.dtype,
        "max_running_requests": plan.max_sequences,
        "chunked_prefill_size": plan.chunk_size,
        "max_total_num_tokens": service.kv_tokens,
        "weight_version": service.dispatcher.weights.version,
    }
    if isinstance(handoffs := service.dispatcher.in_flight.handoffs, PrefillHandoffs):
        resolved["disaggregation_bootstrap_port"] = handoffs.port
    state, total = dict(resolved), service.dispatcher.metrics.total
    if service.drafts_per_step and total.decodes:
        state["avg_spec_accept_length"] = total.decoded_tokens / total.decodes
    ratio = service.planning.settings.swa_full_tokens_ratio or DEFAULT_SWA_RATIO
    resolved["swa_full_tokens_ratio"] = plan.kv.sliding.ratio if plan.kv.sliding else ratio
    about = {"version": __version__, "internal_states": [state], "plan": to_json(service.planning)}
    return json_response(msgspec.to_builtins(service.planning.settings) | resolved | about)


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache(request: Request, timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
    """Empty the prefix cache, waiting up to `timeout` seconds for open requests to finish."""
    dispatcher, deadline = service_of(request).dispatcher, time.monotonic() + timeout
    await read_body(request)  # From the end of the body on, a disconnect cancels the wait.
    while (flushed := await dispatcher.flush_cache()) is None:
        if time.monotonic() >= deadline:
            raise RequestError("the cache was not flushed, because requests are running or waiting")
        await asyncio.sleep(_FLUSH_RETRY_S)
    slots = "" if flushed.free_state_slots is None else f"{flushed.free_state_slots} state slots are free.\n"
    return PlainTextResponse(f"Cache flushed.\n{flushed.free_tokens} tokens are free.\n{slots}")


@router.post("/abort_request")
async def abort_request(request: Request) -> Response:
    """Abort the request with this `rid`, or all requests."""
    body = parse(await read_object(request), AbortBody, {})
    service_of(request).dispatcher.abort(None if body.abort_all else body.rid)
    return Response()


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    service = service_of(request)
    content = await read_body(request)
    body = parse(fields := decode_object(content), TokenizeBody, {})
    service.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    if body.prompt is None:
        prompt, _ = await ChatRequest.parse(service, fields, len(content)).render(whole=True)
        limit = service.plan.context_length
        return json_response({"tokens": prompt.tokens, "count": len(prompt.tokens), "max_model_len": limit})
    is_batch = isinstance(body.prompt, list)
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    check_sequence_count(len(texts), "prompt")
    size = check_characters(texts, MAX_TOKENIZE_CHARACTERS, "prompt")
    encode = service.frontend.tokenizer.encode
    tokens = await off_loop(size, lambda: [encode(text, body.add_special_tokens) for text in texts])
    counts = list(map(len, tokens))
    arrays = list(map(LazyArray, tokens))
    answer = {"tokens": arrays, "count": counts} if is_batch else {"tokens": arrays[0], "count": counts[0]}
    return LazyResponse({**answer, "max_model_len": service.plan.context_length})


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    service = service_of(request)
    body = parse(await read_object(request), DetokenizeBody, {})
    service.check_model(body.model)
    batch, tokenizer = split_prompts(body.tokens, "tokens", takes_text=False), service.frontend.tokenizer
    for tokens in batch:
        service.frontend.check_tokens(tokens, "tokens")
    texts = await off_loop(sum(map(len, batch)), lambda: tokenizer.decode_batch(batch, body.skip_special_tokens))
    text = texts if batch is body.tokens else texts[0]
    return json_response({"text": text, "prompt": text})  # SGLang's clients read `text`, and vLLM's read `prompt`.


def _model_cards(service: Service) -> dict[int, dict[str, Any]]:
    """Describe the base model, under the key 0, and each LoRA adapter, under its id."""
    base = {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "core",
        "root": service.planning.settings.model_path,
        "max_model_len": service.plan.context_length,
    }
    adapters = service.frontend.adapters.loaded.values()
    return {0: base} | {it.id: base | {"id": it.name, "root": it.path, "parent": service.model_name} for it in adapters}
