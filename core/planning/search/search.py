"""The search itself. It plans layouts for each kind of GPU, and then tries further flags on the most promising."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from msgspec import structs

from core.api import E4M3
from core.errors import UsageError
from core.plan import DisaggregationPlan, Plan
from core.planning.estimate.serving import REQUEST_LIMIT, Estimator
from core.planning.estimate.workload import Targets, Workload
from core.planning.explain.performance import figure, timed_tables
from core.planning.explain.planner import Planner
from core.planning.explain.result import CommandExtras
from core.planning.explain.servable import LayoutWalk, planner_for_profiles
from core.planning.inputs.machine.hardware import device_of
from core.planning.inputs.plugins.registry import Registry
from core.planning.search.deployments import Deployment, Pool, Server, size_pool
from core.planning.settings import Settings
from core.planning.solve.features.pairing import Peer, peer_problems

_GPU_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
_COUNTS_TRIED = 4
"""How many numbers of GPUs are tried, from the smallest that serves the workload."""
_LAYOUTS_REFINED = 2
_SHOWN = 5
_REQUESTS_IN_A_GROUP = 128
"""What a DP-attention group may run. The default limit is the whole server's, and would leave large layouts idle."""
_MORE_REQUESTS = 4
"""The factor by which a request limit is raised if it bounds a server."""

Point = tuple[float, float]
"""Output tokens a second for one user, and for one GPU."""


@dataclass(frozen=True, slots=True)
class Query:
    """What to search for."""

    workload: Workload
    targets: Targets
    gpus: Sequence[str]
    prices: Mapping[str, float]
    """The price of one GPU for an hour, for all of `gpus` or for none."""

    def cost(self, deployment: Deployment) -> float | None:
        """Return the price of a deployment for an hour, if prices were given."""
        return deployment.gpus * self.prices[deployment.gpu] if self.prices else None


@dataclass(frozen=True, slots=True)
class Findings:
    """What a search found."""

    query: Query
    best: Sequence[Deployment]
    """The cheapest first. Among several kinds of GPU, each has only its best."""
    frontiers: Mapping[str, Sequence[Point]]
    """For each kind of GPU in `best`, the loads that no other beats in both respects, the slowest for a user first."""
    ruled_out: Mapping[str, str]
    """Why a kind of GPU has no deployment."""
    others: Sequence[Deployment] = ()
    """The best of each further kind of GPU, for which `best` has no room."""


def search(settings: Settings, query: Query, registry: Registry, extras: CommandExtras) -> Findings:
    """Search the kinds of GPU, layouts and flags that `settings` leave open."""
    if extras.problems:
        return Findings(query, (), {}, dict.fromkeys(query.gpus, "; ".join(each.message for each in extras.problems)))
    planner = planner_for_profiles(settings, registry, extras)
    searches = {gpu: _GPUSearch(structs.replace(settings, gpu=gpu), query, planner, registry) for gpu in query.gpus}
    found = {gpu: sorted(each.deployments(), key=lambda one: one.rank) for gpu, each in searches.items()}
    kept = _SHOWN if sum(map(bool, found.values())) == 1 else 1
    leaders = [each for deployments in found.values() for each in deployments[:kept]]
    leaders.sort(key=lambda each: (query.cost(each) or 0, each.rank))
    best = leaders[:_SHOWN]
    frontiers = {gpu: searches[gpu].frontier() for gpu in dict.fromkeys(each.gpu for each in best)}
    ruled_out = {gpu: searches[gpu].obstacle() for gpu in found if not found[gpu]}
    return Findings(query, best, frontiers, ruled_out, leaders[_SHOWN:])


class _GPUSearch:
    """The search on one kind of GPU."""

    def __init__(self, settings: Settings, query: Query, planner: Planner, registry: Registry) -> None:
        assert query.workload.rate
        self._settings, self._query, self._planner, self._rate = settings, query, planner, query.workload.rate
        self._device = device_of(registry.gpus[str(settings.gpu)])
        self._tables = timed_tables(settings, self._device, registry)
        self._walk = LayoutWalk(settings, planner, registry)
        self._servers: list[Server] = []
        self._unfit: str | None = None

    def deployments(self) -> list[Deployment]:
        """Return every deployment that was tried and meets the targets."""
        if not (smallest := next(self._layouts(_GPU_COUNTS), None)):
            return []
        layout = smallest.estimator.plan.layout
        least = layout.replica_ranks // self._settings.pp_size
        self._servers = list(self._layouts([count for count in _GPU_COUNTS if count >= least][:_COUNTS_TRIED]))
        pools = _sized(self._servers, self._rate, self._query.targets)
        # The fastest layout may meet the targets only with further flags.
        promising = [each.server for each in pools[:_LAYOUTS_REFINED]]
        fastest = min(self._servers, key=lambda each: each.estimator.burst(1).per_token_ms)
        variants = [
            each for server in promising + [fastest] * (fastest not in promising) for each in self._vary(server)
        ]
        self._servers += variants
        pools += _sized(variants, self._rate, self._query.targets)
        unlimited = list(self._with_more_requests(sorted(pools, key=_rank)[:_LAYOUTS_REFINED]))
        self._servers += unlimited
        pools += _sized(unlimited, self._rate, self._query.targets)
        return [*(Deployment((each,)) for each in pools), *self._disaggregated()]

    def frontier(self) -> list[Point]:
        """Return the trade-off among ordinary servers, at the loads that meet the first-token target."""
        targets = Targets(first_token_ms=self._query.targets.first_token_ms)
        points = [
            (1e3 / each.per_token_ms, each.output_tokens_per_s / server.gpus)
            for server in self._servers
            for each in server.estimator.sweep()
            if each.per_token_ms and targets.allow(each.first_token_ms, each.per_token_ms)
        ]
        frontier: list[Point] = []
        for point in sorted(points, reverse=True):
            if not frontier or point[1] > frontier[-1][1]:
                frontier.append(point)
        return frontier[::-1]

    def obstacle(self) -> str:
        """Say why `deployments` found none."""
        if alone := [each.estimator.burst(1) for each in self._servers]:
            first, later = min(each.first_token_ms for each in alone), min(each.per_token_ms for each in alone)
            best = f"{figure(first)} ms to its first token, and {figure(later)} ms a token"
            return f"no layout meets the targets; at best, a lone request takes {best}"
        return self._unfit or "; ".join(each.message for each in self._planner.outcome(self._walk.closest()).problems)

    def _layouts(self, counts: Sequence[int]) -> Iterator[Server]:
        for each in self._walk.servable(counts):
            server, groups = self._server(each.settings, each.plan), each.plan.layout.attention_dp
            if server and groups > 2 and not each.settings.max_running_requests:
                server = self._limited_to(server, _REQUESTS_IN_A_GROUP) or server
            if server:
                yield server

    def _vary(self, server: Server) -> Iterator[Server]:
        """Yield a layout with an FP8 KV cache, with the model's own MTP layer, and with both, where those are open."""
        settings = server.settings
        may_draft = bool(self._query.workload.accept and not settings.speculative_algorithm)
        caches = [{}, *[{"kv_cache_dtype": E4M3}] * (settings.kv_cache_dtype == "auto")]
        for cache, draft in product(caches, [{}, *[{"speculative_algorithm": "EAGLE"}] * may_draft]):
            if (cache or draft) and (varied := self._edited(server, **cache, **draft)):
                yield varied

    def _with_more_requests(self, pools: Iterable[Pool]) -> Iterator[Server]:
        """Yield servers with a higher request limit, for the pools that need copies only because of the default one."""
        for pool in () if self._settings.max_running_requests else pools:
            is_limited = pool.copies > 1 and pool.busiest.throughput_bound == REQUEST_LIMIT
            higher = _MORE_REQUESTS * pool.server.estimator.plan.max_sequences
            if is_limited and (server := self._limited_to(pool.server, higher)):
                yield server

    def _limited_to(self, server: Server, in_a_group: int) -> Server | None:
        """Set the request limit of each DP-attention group, though to no more than recurrent state leaves room for."""
        groups = server.estimator.plan.layout.attention_dp
        edited = self._edited(server, max_running_requests=in_a_group * groups)
        if edited and (fitting := edited.estimator.plan.max_sequences) < in_a_group:
            return self._edited(server, max_running_requests=fitting * groups)
        return edited

    def _disaggregated(self) -> Iterator[Deployment]:
        """Yield the best pools of decode and of prefill workers, if the planner accepts them as a pair."""
        if self._settings.disaggregation_mode != "null" or self._query.workload.output == 1:
            return
        targets, servers = self._query.targets, [each for each in self._servers if each.settings.pp_size == 1]
        if not (decode := self._workers(servers, "decode", targets)):
            return
        # The prefill workers must write the same KV, and get the time that the handoff leaves.
        shared = {name: getattr(decode.server.settings, name) for name in ("kv_cache_dtype", "speculative_algorithm")}
        alike = [each for each in servers if all(getattr(each.settings, name) == it for name, it in shared.items())]
        left = targets.first_token_ms and targets.first_token_ms - decode.estimate.first_token_ms
        if prefill := self._workers(alike, "prefill", Targets(first_token_ms=left)):
            peer = Peer(decode.server.settings, decode.server.estimator.plan, ())
            if not any(peer_problems(prefill.server.settings, prefill.server.estimator.plan, peer)):
                yield Deployment((prefill, decode))

    def _workers(self, servers: Iterable[Server], mode: Any, targets: Targets) -> Pool | None:
        """Rank the servers as workers by the plans that they have, and negotiate only the best."""
        role = DisaggregationPlan(mode=mode, backend="", factory="", host="", bootstrap_port=0, timeout=math.inf)
        guesses = (self._server(it.settings, structs.replace(it.estimator.plan, disaggregation=role)) for it in servers)
        for guess in _sized(filter(None, guesses), self._rate, targets)[:_LAYOUTS_REFINED]:
            worker = self._edited(guess.server, disaggregation_mode=mode)
            if worker and (pool := size_pool(worker, self._rate, targets)):
                return min(
                    [pool, *_sized(self._with_more_requests([pool]), self._rate, targets)], key=lambda it: it.gpus
                )
        return None

    def _edited(self, server: Server, **changes: Any) -> Server | None:
        settings = structs.replace(server.settings, **changes)
        outcome = self._planner.outcome(settings)
        return self._server(settings, outcome.plan) if outcome.plan and not outcome.problems else None

    def _server(self, settings: Settings, plan: Plan) -> Server | None:
        try:
            return Server(settings, Estimator(plan, self._device, self._query.workload, self._tables))
        except UsageError as error:
            self._unfit = str(error)
            return None


def _sized(servers: Iterable[Server], rate: float, targets: Targets) -> list[Pool]:
    """Return a pool of each server that can meet the targets, the best first."""
    pools = filter(None, (size_pool(each, rate, targets) for each in servers))
    return sorted(pools, key=_rank)


def _rank(pool: Pool) -> tuple[float, ...]:
    return Deployment((pool,)).rank
