"""`core bench`."""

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
"""Prompts are all made before the clock starts."""
_OTHER_FILES = 256


def add_bench_command(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_command("bench", help="measure throughput and latency of any OpenAI-compatible server")
    parser.set_defaults(run=lambda arguments, _: _bench(arguments))
    add = parser.add_argument
    add("url", nargs="?", default="127.0.0.1:30000", metavar="URL", help="default: %(default)s")
    add("--model", help="default: the first that the server lists")
    add("--api-key", metavar="KEY", help=f"default: {KEY_VARIABLE}")
    add("--api", choices=get_args(Api), default="completions", help="completions sends token ids, and chat words")
    add("--requests", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--concurrency", type=positive, metavar="N", help="most requests open at once (default: 16, or all at a rate)")
    add("--rate", type=amount, metavar="R", help="requests arrive at random, R a second on average")
    add("--input-tokens", type=span, default="256", metavar="N[-M]", help="default: %(default)s")
    add("--output-tokens", type=span, default="128", metavar="N[-M]", help="default: %(default)s")
    add("--shared-prefix", type=whole, default=0, metavar="N", help="more input tokens, the same in every prompt")
    add("--vocabulary", type=positive, default=30_000, metavar="N", help="ids stay below it (default: %(default)s)")
    add("--allow-eos", dest="ignore_eos", action="store_false", help="for a server that refuses ignore_eos")
    add("--seed", help="send the prompts of an earlier run (default: new ones, which no prefix cache holds)")
    add("--no-warm-up", dest="warm_up", action="store_false", help="send no unmeasured requests first")
    add("--timeout", type=amount, default=600, metavar="SECONDS", help="of silence, for a request to fail")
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
    """Each is an open file, and a shell often allows 1,024."""
    import resource  # Windows has none, and can still plan.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := count + _OTHER_FILES):
        with suppress(ValueError, OSError):  # The requests that fail will say why.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
