"""SGLang's routes that load and unload a LoRA adapter."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from msgspec import Struct

from core.errors import RequestError
from core.planning.inputs.model.adapters import AdapterSpec
from core.server.client.limits import Label
from core.server.client.service import Service, service_of
from core.server.protocols.access import admin_router
from core.server.protocols.errors import openai_error
from core.server.protocols.http import json_response
from core.server.protocols.parsing import parse, read_object

router = admin_router()


class UnloadBody(Struct):
    lora_name: Label


class LoadBody(UnloadBody):
    lora_path: Label
    pinned: bool = False


@router.post("/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    """Load an adapter from a folder of the server's, or from the hub."""

    async def load(service: Service, fields: dict[str, Any]) -> None:
        body = parse(fields, LoadBody, {})
        if not (body.lora_name and body.lora_path):
            raise RequestError("lora_name and lora_path must not be empty", "lora_name")
        await service.adapter_loader.load(AdapterSpec(body.lora_name, body.lora_path, body.pinned))

    return await _change(request, load)


@router.post("/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    """Unload an adapter. Requests that already use it run to their end."""

    async def unload(service: Service, fields: dict[str, Any]) -> None:
        service.adapter_loader.unload(parse(fields, UnloadBody, {}).lora_name)

    return await _change(request, unload)


async def _change(request: Request, change: Callable[[Service, dict[str, Any]], Awaitable[None]]) -> Response:
    """Make a change, and reply with SGLang's fields. A refusal also has the `error` that every route's does."""
    service = service_of(request)
    service.dispatcher.check_open()
    outcome: dict[str, Any] = {"success": True, "error_message": ""}
    status = 200
    try:
        await change(service, await read_object(request))
    except RequestError as error:
        outcome = {"success": False, "error_message": str(error), "error": openai_error(error).error}
        status = error.status
    loaded = {name: each.path for name, each in service.frontend.adapters.loaded.items()}
    return json_response(outcome | {"loaded_adapters": loaded}, status)
