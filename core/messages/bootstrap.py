"""What the frontends of a decode worker and a prefill worker send each other, over the latter's bootstrap port.

One connection carries all their requests. `core.messages.handoff` describes the steps of one.
"""

from typing import Annotated

from msgspec import Meta, Struct

from core.messages.handoff import Room, Source

PROTOCOL = 1
"""The version of these messages, and of those between ranks. It is a trait of the profile, so `Hello` never changes."""

_Text = Annotated[str, Meta(max_length=4096)]


class Hello(Struct, frozen=True, tag=True):
    """The first message in each direction."""

    profile: dict[_Text, _Text]
    """What the sender's KV depends on. See `core.planning.solve.features.pairing`."""


class Ping(Struct, frozen=True, tag=True):
    """A heartbeat, in either direction."""


class Claim(Struct, frozen=True, tag=True):
    """The decode worker has this request, and will ask for its KV when it has room."""

    room: Room
    digest: Annotated[bytes, Meta(max_length=32)]


class Start(Struct, frozen=True, tag=True):
    """The decode worker has room for the request's KV."""

    room: Room


class Progress(Struct, frozen=True, tag=True):
    """The prefill worker has computed more of the request."""

    room: Room
    source: Source


class End(Struct, frozen=True, tag=True):
    """The sender is done with the request. Only a decode worker can end one without a `failure`."""

    room: Room
    failure: _Text | None = None


Message = Hello | Ping | Claim | Start | Progress | End
