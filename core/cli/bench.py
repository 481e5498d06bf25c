"""`core bench`: sends a synthetic workload to an OpenAI-compatible server, and reports throughput and latency."""

import argparse
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import get_args

import msgspec

from core.bench.workload import Api, Workload
from core.cli.argument_types import amount, positive, span, whole
from core.cli.arguments import usable_key
from core.errors import UsageError
from core.planning.settings import KEY_VARIABLE

_MAX_REQUESTS, _MAX_TOKENS = 1_000_000, 200_000_000
"""Limits on the size of a run, because every prompt is generated before timing starts."""
_OTHER_FILES = 256


def add_bench_command(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register the `bench` subcommand."""
    parser = add_command("bench", help="measure throughput and latency of any OpenAI-compatible server")
    parser.set_defaults(run=lambda arguments, _: _bench(arguments))
    add = parser.add_argument
    add("url", nargs="?", default="127.0.0.1:30000", metavar="URL", help="the server (default: %(default)s)")
    add("--model", help="the model to request (default: the first that the server lists)")
    add("--api-key", metavar="KEY", help=f"the server's API key (default: {KEY_VARIABLE})")
    add("--api", choices=get_args(Api), default="completions", help="completions sends token ids; chat sends text")
    add("--requests", type=positive, default=64, metavar="N", help="how many requests to send (default: %(default)s)")
    add(
        "--concurrency",
        type=positive,
        metavar="N",
        help="the maximum requests in flight (default: 16, or no limit with --rate)",
    )
    add("--rate", type=amount, metavar="R", help="requests arrive at random, R a second on average")
    add("--input-tokens", type=span, default="256", metavar="N[-M]", help="prompt length (default: %(default)s)")
    add("--output-tokens", type=span, default="128", metavar="N[-M]", help="output length (default: %(default)s)")
    add("--shared-prefix", type=whole, default=0, metavar="N", help="add a prefix of N tokens that all prompts share")
    add(
        "--vocabulary",
        type=positive,
        default=30_000,
        metavar="N",
        help="use only token ids below N (default: %(default)s)",
    )
    add(
        "--allow-eos",
        dest="ignore_eos",
        action="store_false",
        help="do not send ignore_eos, for servers that refuse it",
    )
    add("--seed", help="send the prompts of an earlier run (default: new ones, which no prefix cache holds)")
    add("--no-warm-up", dest="warm_up", action="store_false", help="send no unmeasured requests first")
    add("--timeout", type=amount, default=600, metavar="SECONDS", help="fail a request after this long without data")
    add("--json", action="store_true", help="print the figures as JSON")


def _bench(arguments: argparse.Namespace) -> int:
    from core.bench.client import Target, run  # aiohttp takes longer to import than a whole plan.
    from core.bench.figures import as_lines, summarize

    arguments.concurrency = arguments.concurrency or (arguments.requests if arguments.rate else 16)
    workload = Workload(**{each.name: getattr(arguments, each.name) for each in fields(Workload)})
    tokens = workload.requests * (workload.shared_prefix + workload.input_tokens[1])
    if workload.requests > _MAX_REQUESTS or tokens > _MAX_TOKENS:
        raise UsageError(f"a run may have {_MAX_REQUESTS:,} prompts, of {_MAX_TOKENS:,} tokens; lower --requests")
    _allow_connections(workload.concurrency)
    key = usable_key(os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key)
    target, seed = Target(arguments.url, arguments.model, key, arguments.timeout), arguments.seed or os.urandom(4).hex()
    figures = summarize(run(target, workload, seed, warm_up=arguments.warm_up))
    if arguments.json:
        about = {"url": target.base, "seed": seed, "workload": workload}
        print(msgspec.json.encode(about | msgspec.structs.asdict(figures)).decode())
    else:
        print(f"{figures.model!r} at {target.base}, seed {seed}", *as_lines(figures), sep="\n")
    return 1 if figures.failures else 0


def _allow_connections(count: int) -> None:
    """Raise the open-file limit to allow `count` connections, since a shell's default is often only 1,024."""
    import resource  # Imported late: Windows lacks this module, and must still be able to plan.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := count + _OTHER_FILES):
        with suppress(ValueError, OSError):  # The requests that fail will say why.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
