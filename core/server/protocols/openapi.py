"""Builds the OpenAPI document: routes come from FastAPI, and request schemas from the structs that parse them."""

import json
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from core.chat.conversation import Conversation
from core.messages.sampling_params import RANGES
from core.server.protocols import rollouts
from core.server.protocols.access import OPEN_PATHS
from core.server.protocols.anthropic.body import CountTokensBody, MessagesBody
from core.server.protocols.chat_request import ChatBody
from core.server.protocols.control import AbortBody, DetokenizeBody, TokenizeBody
from core.server.protocols.embeddings import EmbeddingsBody, RerankBody
from core.server.protocols.errors import AnthropicErrorBody, ErrorBody, is_anthropic
from core.server.protocols.generate import FIELD_NAMES, GenerateBody, Sampling
from core.server.protocols.lora import LoadBody, UnloadBody
from core.server.protocols.openai.completions import CompletionBody
from core.server.protocols.responses.body import MessageItem, ResponsesBody

_BODIES: dict[str, tuple[type, ...]] = {
    "/v1/completions": (CompletionBody,),
    "/v1/chat/completions": (ChatBody, Conversation),
    "/v1/responses": (ResponsesBody,),
    "/v1/messages": (MessagesBody,),
    "/v1/messages/count_tokens": (CountTokensBody,),
    "/v1/embeddings": (EmbeddingsBody,),
    "/v1/rerank": (RerankBody,),
    "/v2/rerank": (RerankBody,),
    "/generate": (GenerateBody,),
    "/tokenize": (TokenizeBody,),
    "/detokenize": (DetokenizeBody,),
    "/abort_request": (AbortBody,),
    **rollouts.BODIES,
    "/load_lora_adapter": (LoadBody,),
    "/unload_lora_adapter": (UnloadBody,),
}
_TEXT = {"type": "string"}
_TOKENS = {"type": "array", "items": {"type": "integer", "minimum": 0}}


def document(app: FastAPI, needs_key: bool) -> dict[str, Any]:
    described = get_openapi(title=app.title, version=app.version, routes=app.routes)
    for path, operations in described["paths"].items():
        schema = _reference(AnthropicErrorBody if is_anthropic(path) else ErrorBody)
        error = {"description": "An error", "content": {"application/json": {"schema": schema}}}
        for operation in operations.values():
            operation["responses"] = {"200": {"description": "Done"}, "default": error}
            if needs_key and path not in OPEN_PATHS:
                operation["security"] = [{"key": []}, {"x-api-key": []}]
            if parts := list(map(_reference, _BODIES.get(path, ()))):
                content = {"application/json": {"schema": {"allOf": parts} if parts[1:] else parts[0]}}
                operation["requestBody"] = {"required": True, "content": content}
    schemes = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return described | {"components": {"schemas": _schemas(), "securitySchemes": schemes}}


def _schemas() -> dict[str, Any]:
    kinds = [ErrorBody, AnthropicErrorBody, Sampling, *(kind for parts in _BODIES.values() for kind in parts)]
    _, generated = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    # Convert Python's regex anchors to those of JSON Schema.
    schemas: dict[str, Any] = json.loads(json.dumps(generated).replace(r'"\\A', '"^').replace(r'\\Z"', '$"'))

    # Add the constraints that are checked after parsing, and so are not in the structs' types.
    fields = {kind: schemas[kind.__name__]["properties"] for kind in kinds}
    fields[CompletionBody]["prompt"] = fields[EmbeddingsBody]["input"] = _one_or_many(_TEXT, _TOKENS)
    fields[GenerateBody]["input_ids"] = fields[DetokenizeBody]["tokens"] = _one_or_many(_TOKENS)
    fields[GenerateBody]["sampling_params"] = _one_or_many(_reference(Sampling))
    schemas[MessageItem.__name__]["required"].remove("type")
    for kind in (CompletionBody, ChatBody, Sampling):
        for name, (_, low, high) in RANGES.items():
            if field := fields[kind].get(FIELD_NAMES.get(name, name) if kind is Sampling else name):
                field |= {} if field.get("type") == "boolean" else {"minimum": low, "maximum": high}
        bias = {"type": "number", "minimum": -100, "maximum": 100}
        token = {"pattern": "^(0|[1-9][0-9]*)$"}
        fields[kind]["logit_bias"] = {"type": "object", "propertyNames": token, "additionalProperties": bias}
        fields[kind]["stop_token_ids"] = _TOKENS
    return schemas


def _reference(kind: type) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{kind.__name__}"}


def _one_or_many(*forms: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [*forms, {"type": "array", "minItems": 1, "items": {"anyOf": list(forms)}}]}
