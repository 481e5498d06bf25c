"""Reads the router's `bootstrap_*` fields, and gives each of a request's sequences its `Handoff`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from core.errors import RequestError
from core.messages import Request
from core.messages.handoff import Handoff, Port
from core.messages.sampling_params import SamplingParams
from core.plan import DisaggregationPlan
from core.server.client.handoffs.digests import digest
from core.text.generation import Generation

_Host = Annotated[str, Meta(min_length=1, max_length=255, pattern=r"\A[\w.:%\[\]-]+\Z")]
_Room = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Value = TypeVar("_Value")
_UNSAMPLED = SamplingParams(temperature=0)


class Bootstrap(Struct):
    """The fields that a router adds to a request before it sends it to both workers. For a batch they may be lists."""

    bootstrap_host: _Host | list[_Host] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: _Room | list[_Room] | None = None


def hand_off(
    generations: Sequence[Generation],
    fields: Bootstrap,
    plan: DisaggregationPlan,
    adapters: Mapping[int, str],
    weight_version: str | None,
) -> list[Generation]:
    """Return a request's sequences as this worker is to run them. `adapters` has each adapter's fingerprint, by id."""
    if fields.bootstrap_host is None or fields.bootstrap_room is None:
        routes = "/generate, /v1/completions or /v1/chat/completions"
        message = f"a {plan.mode} worker needs bootstrap_host and bootstrap_room; send {routes} through the router"
        raise RequestError(message, "bootstrap_room" if fields.bootstrap_host else "bootstrap_host")
    hosts = _spread(fields.bootstrap_host, len(generations), "bootstrap_host")
    ports = _spread(fields.bootstrap_port, len(generations), "bootstrap_port")
    rooms = _spread(fields.bootstrap_room, len(generations), "bootstrap_room")
    own = []
    for index, generation in enumerate(generations):
        request = generation.request
        handoff = Handoff(
            host=hosts[index].strip("[]"),
            port=ports[index] or plan.bootstrap_port,
            room=(rooms[index], index),
            length=(length := _prefilled_length(request)),
            digest=digest(request, length, adapters.get(request.adapter, ""), weight_version),
        )
        generation.request = request = replace(request, handoff=handoff)
        own.append(_unsampled(request) if plan.mode == "prefill" else generation)
    return own


def _spread(value: _Value | list[_Value], count: int, name: str) -> list[_Value]:
    """Return a field's value for each of `count` sequences. A list has an entry for each prompt, or for each sample."""
    values = value if isinstance(value, list) else [value]
    if not values or count % len(values):
        raise RequestError(f"{name} has {len(values)} entries for {count} sequences", name)
    return [each for each in values for _ in range(count // len(values))]


def _prefilled_length(request: Request) -> int:
    """Return how many positions the prefill worker computes: all before the first whose logits the reply needs.

    An image or audio clip is computed by one worker, whole.
    """
    scored = request.params.prompt_logprobs_from
    length = max(len(request.prompt) if scored is None else min(scored, len(request.prompt)), 1) - 1
    return min([length, *(each.start for each in request.media if each.stop > length)])


def _unsampled(request: Request) -> Generation:
    """Return a prefill worker's sequence. It samples nothing, so its reply has no tokens and no logprobs.

    It preempts no other, since a decode worker may be reading that one's pages.
    """
    return Generation(replace(request, params=_UNSAMPLED, max_tokens=1, grammar=None, preempts_below=None), None)
