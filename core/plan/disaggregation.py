"""The part of the plan that makes a server one half of a prefill/decode pair."""

from typing import Literal

from msgspec import Struct


class DisaggregationPlan(Struct, frozen=True, kw_only=True):
    """A worker's role, and how it reaches the workers of the other role."""

    mode: Literal["prefill", "decode"]
    backend: str
    """The name of the transfer backend."""
    factory: str
    """The `module:attribute` of the callable that makes a `Transport`."""
    host: str
    """The address on which node 0 of a prefill worker listens for decode workers."""
    bootstrap_port: int
    """The port of a prefill worker. A decode worker uses it for requests that name none."""
    timeout: float
    """The seconds after which a silent or absent worker fails a request."""
