"""Deployments: how many of which servers carry a rate of requests, and how they then perform."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from core.planning.estimate.serving import Estimate, Estimator
from core.planning.estimate.workload import Targets
from core.planning.settings import Settings


@dataclass(frozen=True, slots=True)
class Server:
    """A command that the planner has accepted, with its estimator."""

    settings: Settings
    estimator: Estimator

    @property
    def gpus(self) -> int:
        return self.estimator.plan.layout.ranks


@dataclass(frozen=True)
class Pool:
    """The fewest copies of one server that carry `rate` requests a second, which a router divides evenly."""

    server: Server
    rate: float
    busiest: Estimate
    """Of one copy, at the highest rate that meets the targets."""

    @property
    def copies(self) -> int:
        return math.ceil(self.rate / self.busiest.requests_per_s)

    @property
    def gpus(self) -> int:
        return self.copies * self.server.gpus

    @property
    def most_requests_per_s(self) -> float:
        return self.copies * self.busiest.requests_per_s

    @cached_property
    def estimate(self) -> Estimate:
        """Of one copy, under its share of the requests."""
        share, limits = self.rate / self.copies, Targets(self.busiest.first_token_ms, self.busiest.per_token_ms)
        found = self.server.estimator.busiest(limits, share) or self.busiest
        # The two bisections may end a hair apart, but the share is known to be within reach.
        tokens = share * found.output_tokens_per_s / found.requests_per_s
        return replace(found, requests_per_s=share, output_tokens_per_s=tokens)


@dataclass(frozen=True, slots=True)
class Deployment:
    """One pool of ordinary servers, or a pool of prefill workers and a pool of decode workers."""

    pools: tuple[Pool, ...]

    @property
    def gpu(self) -> str:
        return self.pools[0].server.estimator.device.name

    @property
    def gpus(self) -> int:
        return sum(each.gpus for each in self.pools)

    @property
    def first_token_ms(self) -> float:
        return sum(each.estimate.first_token_ms for each in self.pools)

    @property
    def per_token_ms(self) -> float:
        return self.pools[-1].estimate.per_token_ms

    @property
    def output_tokens_per_s(self) -> float:
        return self.pools[-1].copies * self.pools[-1].estimate.output_tokens_per_s

    @property
    def most_requests_per_s(self) -> float:
        return min(each.most_requests_per_s for each in self.pools)

    @property
    def has_fp8_cache(self) -> bool:
        return any(each.server.estimator.plan.kv.dtype.startswith("fp8") for each in self.pools)

    @property
    def rank(self) -> tuple[int, bool, int, float]:
        """The order on one kind of GPU: the fewest GPUs, unchanged output, the simpler, and the most headroom."""
        return self.gpus, self.has_fp8_cache, len(self.pools), -self.most_requests_per_s


def size_pool(server: Server, rate: float, targets: Targets) -> Pool | None:
    """Return the fewest copies of a server that carry `rate` within the targets, or None if no number does."""
    busiest = server.estimator.busiest(targets)
    return Pool(server, rate, busiest) if busiest else None
