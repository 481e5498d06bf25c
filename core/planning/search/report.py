"""Renders the findings of a search as text or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from core.planning.explain.performance import figure, unmeasured
from core.planning.explain.record import SCHEMA
from core.planning.explain.report import bullets, command
from core.planning.explain.result import CommandExtras
from core.planning.inputs.plugins.registry import Registry
from core.planning.search import chart
from core.planning.search.deployments import Deployment, Pool
from core.planning.search.search import Findings, Query
from core.planning.settings import to_arguments
from core.planning.wording import counted, listed, table

_SECONDS_AN_HOUR = 3600


def findings_json(findings: Findings, extras: CommandExtras, registry: Registry) -> dict[str, Any]:
    """Return what `--search --json` prints."""
    query = findings.query

    def of_pool(pool: Pool) -> dict[str, Any]:
        arguments = [word for flag in to_arguments(pool.server.settings, extras.spelt_out) for word in flag]
        return {"copies": pool.copies, "gpus": pool.server.gpus, "args": arguments, "estimate": asdict(pool.estimate)}

    def of_deployment(each: Deployment) -> dict[str, Any]:
        figures = ("gpu", "gpus", "output_tokens_per_s", "first_token_ms", "per_token_ms", "most_requests_per_s")
        return {name: getattr(each, name) for name in figures} | {
            "output_tokens_per_s_per_gpu": each.output_tokens_per_s / each.gpus,
            "cost_per_hour": query.cost(each),
            "cost_per_million_tokens": _cost_of_a_million(each, query),
            "unmeasured": _unmeasured(each, query, registry),
            "servers": list(map(of_pool, each.pools)),
        }

    return {
        "schema": SCHEMA,
        "ok": bool(findings.best),
        "workload": asdict(query.workload),
        "targets": asdict(query.targets),
        "deployments": list(map(of_deployment, findings.best)),
        "frontiers": findings.frontiers,
        "ruled_out": findings.ruled_out,
    }


def findings_text(findings: Findings, extras: CommandExtras, registry: Registry, width: int) -> str:
    """Return the table of the best deployments, their commands, the chart, and why other GPUs were ruled out."""
    query, best = findings.query, findings.best
    sections = [[f"{'Servable' if best else 'Refused'}: {query.workload}"]]
    if best:
        header = ["", "GPUs", "first token ms", "per token ms", "tokens/s a GPU", "up to requests/s"]
        header += ["cost an hour", "a million tokens"] * bool(query.prices)
        sections.append(list(table([[f"{n}.", *_cells(each, query)] for n, each in enumerate(best, 1)], header)))
    for number, each in enumerate(best, 1):
        sections.append([line for pool in each.pools for line in _commands(number, each.gpu, pool, extras, width)])
    if any(findings.frontiers.values()):
        sections.append(list(chart.as_text(findings.frontiers)))
    causes: dict[str, list[str]] = {}
    for gpu, cause in findings.ruled_out.items():
        causes.setdefault(cause, []).append(gpu)
    if causes:
        sections.append(list(bullets("Ruled out", (f"{', '.join(on)}: {why}" for why, on in causes.items()), width)))
    if best:
        unchecked = dict.fromkeys(name for each in best for name in _unmeasured(each, query, registry))
        notes = [f"every figure is an estimate, and estimates have never been measured with {listed(unchecked)}"]
        if any(each.has_fp8_cache for each in best):
            notes.append("an FP8 KV cache changes the model's output; --kv-cache-dtype bf16 rules it out")
        if others := [f"{each.gpus:,} x {each.gpu}" for each in findings.others]:
            notes.append(f"the targets are also met by {listed(others)}; --gpu shows the commands for one kind")
        sections.append(list(bullets("Notes", [*notes, *extras.notes], width)))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _cells(deployment: Deployment, query: Query) -> Iterator[str]:
    yield f"{deployment.gpus:,} x {deployment.gpu}"
    for_a_gpu = deployment.output_tokens_per_s / deployment.gpus
    yield from map(figure, (deployment.first_token_ms, deployment.per_token_ms, for_a_gpu))
    yield figure(deployment.most_requests_per_s)
    if query.prices:
        yield f"{query.cost(deployment):,.2f}"
        yield figure(_cost_of_a_million(deployment, query) or 0)


def _commands(number: int, gpu: str, pool: Pool, extras: CommandExtras, width: int) -> Iterator[str]:
    settings, role = pool.server.settings, pool.server.estimator.plan.disaggregation
    servers = counted(pool.copies, f"{role.mode} worker" if role else "server")
    router = ", behind a router" if role or pool.copies > 1 else ""
    yield f"{number}. {servers} of {pool.server.gpus} x {gpu}{router}; the context is {_context(pool)}"
    if settings.nnodes > 1 and not settings.dist_init_addr:
        yield "  # On each node, add its --node-rank, and --dist-init-addr HOST:PORT of node 0."
    yield command(settings, extras, width)


def _context(pool: Pool) -> str:
    return counted(pool.server.estimator.plan.context_length, "token")


def _cost_of_a_million(deployment: Deployment, query: Query) -> float | None:
    cost = query.cost(deployment)
    return cost and cost / _SECONDS_AN_HOUR / deployment.output_tokens_per_s * 1e6


def _unmeasured(deployment: Deployment, query: Query, registry: Registry) -> list[str]:
    estimators = [pool.server.estimator for pool in deployment.pools]
    names = (name for each in estimators for name in unmeasured(each.plan, each.device, query.workload, registry))
    return list(dict.fromkeys(names))
