"""SGLang's routes for reinforcement learning: updating the weights, pausing, and releasing and resuming memory."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request, Response
from msgspec import Meta, Struct, structs

from core.errors import RequestError
from core.messages.rollouts import (
    ALL_TAGS,
    DEFAULT_GROUP,
    WAIT_SHARE,
    GroupBackend,
    JoinGroup,
    LeaveGroup,
    MemoryTag,
    PauseMode,
    Port,
    ReleaseMemory,
    ResumeMemory,
)
from core.planning.inputs.model.updates import described_tensors
from core.server.client.limits import Label
from core.server.client.service import Service, service_of
from core.server.protocols.access import admin_router
from core.server.protocols.errors import openai_error
from core.server.protocols.http import json_response
from core.server.protocols.parsing import Unimplemented, decode_object, parse, read_body

router = admin_router()
BODIES: dict[str, tuple[type, ...]] = {}
"""The struct that parses each route's body, for the OpenAPI document."""

_Body = TypeVar("_Body")
_Handler = Callable[[Service, _Body], Awaitable[dict[str, Any]]]
_UNIMPLEMENTED: Unimplemented = {
    "load_format": ("auto", "safetensors"),
    **dict.fromkeys(["is_async", "keep_pause", "recapture_cuda_graph"], (False,)),
}


class EmptyBody(Struct):
    pass


class UpdateBody(Struct, kw_only=True):
    flush_cache: bool = True
    abort_all_requests: bool = False
    weight_version: Label | None = None


class FromDiskBody(UpdateBody, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]


class FromDistributedBody(UpdateBody, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: Label = DEFAULT_GROUP


class GroupBody(Struct, kw_only=True):
    group_name: Label = DEFAULT_GROUP


class InitGroupBody(GroupBody, kw_only=True):
    master_address: Label
    master_port: Port
    rank_offset: Annotated[int, Meta(ge=0, lt=2**31)]
    world_size: Annotated[int, Meta(ge=0, lt=2**31)]
    backend: GroupBackend = "nccl"


class BeginUpdateBody(Struct):
    selector: Literal["target", "all"] = "all"


class VersionBody(Struct):
    new_version: Label
    abort_all_requests: bool = True


class PauseBody(Struct):
    mode: PauseMode = "abort"


class MemoryBody(Struct):
    tags: tuple[MemoryTag, ...] = ()


def _route(kind: type[_Body]) -> Callable[[_Handler[_Body]], _Handler[_Body]]:
    """Serve a handler at its own name. Its reply or error gets the `success` and `message` that trainers read."""

    def register(handler: _Handler[_Body]) -> _Handler[_Body]:
        async def endpoint(request: Request) -> Response:
            try:
                (service := service_of(request)).frontend.check_generates()
                body = parse(decode_object(await read_body(request) or b"{}"), kind, _UNIMPLEMENTED)
                return json_response({"success": True} | await handler(service, body))
            except RequestError as error:
                return _refusal(error)

        BODIES[path := f"/{handler.__name__}"] = (kind,)
        router.add_api_route(path, endpoint, methods=["POST"], name=handler.__name__, description=handler.__doc__)
        return handler

    return register


@_route(FromDiskBody)
async def update_weights_from_disk(service: Service, body: FromDiskBody) -> dict[str, Any]:
    """Replace the weights with those of a whole checkpoint."""
    folder = service.planning.settings.download_dir
    op = await asyncio.to_thread(lambda: service.update_checker.from_disk(body.model_path, folder, body.flush_cache))
    waiting = await service.rollouts.update(op, body.weight_version, body.abort_all_requests)
    return _updated(service) | {"num_paused_requests": waiting}


@_route(FromDistributedBody)
async def update_weights_from_distributed(service: Service, body: FromDistributedBody) -> dict[str, Any]:
    """Replace the listed weights with the tensors that the group's rank 0 broadcasts, in this order."""
    headers = described_tensors(body.names, body.dtypes, body.shapes)
    op = await asyncio.to_thread(lambda: service.update_checker.from_group(body.group_name, headers, body.flush_cache))
    await service.rollouts.update(op, body.weight_version, body.abort_all_requests)
    return _updated(service)


@router.post("/update_weights_from_tensor")
async def update_weights_from_tensor() -> Response:
    """Always refused, because its tensors are pickled."""
    error = RequestError(
        "this route takes a pickle, which can run any code, so no pickle is read from a socket; "
        "use /update_weights_from_distributed or /update_weights_from_disk, or Engine.update_weights in one process"
    )
    return _refusal(error)


@_route(InitGroupBody)
async def init_weights_update_group(service: Service, body: InitGroupBody) -> dict[str, Any]:
    """Join a trainer's process group. The reply comes once all its ranks have met."""
    await service.rollouts.run(
        JoinGroup(**structs.asdict(body), timeout=service.planning.settings.watchdog_timeout * WAIT_SHARE)
    )
    return {"message": f"Joined the group {body.group_name}."}


@_route(GroupBody)
async def destroy_weights_update_group(service: Service, body: GroupBody) -> dict[str, Any]:
    await service.rollouts.run(LeaveGroup(body.group_name))
    return {"message": f"Left the group {body.group_name}."}


@_route(BeginUpdateBody)
async def begin_weight_update(service: Service, body: BeginUpdateBody) -> dict[str, Any]:
    """Hold requests back during an update that takes several calls."""
    await service.rollouts.begin_update()
    return {"message": "Requests wait until /end_weight_update."}


@_route(EmptyBody)
async def end_weight_update(service: Service, body: EmptyBody) -> dict[str, Any]:
    await service.rollouts.end_update()
    return _updated(service)


@_route(VersionBody)
async def update_weight_version(service: Service, body: VersionBody) -> dict[str, Any]:
    """Change the version that replies carry, and nothing else."""
    if body.abort_all_requests:
        service.dispatcher.abort(None)
    service.dispatcher.weights.version = body.new_version
    return {"message": "Weight version updated.", "new_version": body.new_version}


@_route(PauseBody)
async def pause_generation(service: Service, body: PauseBody) -> dict[str, Any]:
    """Run nothing until `/continue_generation`. New requests wait."""
    await service.rollouts.pause(body.mode)
    return {"status": "ok", "message": "Generation paused."}


@_route(EmptyBody)
async def continue_generation(service: Service, body: EmptyBody) -> dict[str, Any]:
    await service.rollouts.proceed()
    return {"status": "ok", "message": "Generation continued."}


@_route(MemoryBody)
async def release_memory_occupation(service: Service, body: MemoryBody) -> dict[str, Any]:
    """Give back the device memory of the weights, the KV cache or both."""
    backs_up = service.planning.settings.enable_weights_cpu_backup
    await service.rollouts.release(ReleaseMemory(body.tags or ALL_TAGS, backs_up))
    return {"message": "Memory released."}


@_route(MemoryBody)
async def resume_memory_occupation(service: Service, body: MemoryBody) -> dict[str, Any]:
    await service.rollouts.resume(ResumeMemory(body.tags or ALL_TAGS))
    return {"message": _with_caveat(service, "Memory resumed")}


def _refusal(error: RequestError) -> Response:
    return json_response({"success": False, "message": str(error), "error": openai_error(error).error}, error.status)


def _updated(service: Service) -> dict[str, Any]:
    return {"message": _with_caveat(service, "Weights updated"), "weight_version": service.dispatcher.weights.version}


def _with_caveat(service: Service, done: str) -> str:
    unfit = service.dispatcher.weights.condition.unfit
    return f"{done}, but {unfit}." if unfit else f"{done}."
