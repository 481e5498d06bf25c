"""Compare `core plan --workload` with what `core serve` then measures, on this host's GPU.

Each checkpoint is served with default flags, at 1, 8 and 64 requests and with long prompts. Throughput and time per
token must be within 15% of their estimates. A checkpoint given as `--held-out` should be a model that no constant came
from. It runs at other lengths, and must be within 20%. The time to the first token is shown, but not judged.
"""

import argparse
import json
import shlex
import subprocess
import sys
import traceback
from collections.abc import Iterator

from serving import Server, serving

from core.bench.client import Target, run
from core.bench.figures import summarize
from core.bench.workload import Workload

Load = tuple[int, int, int]
"""The concurrency, and a request's tokens in and out."""

USUAL = ((1, 1024, 256), (8, 1024, 256), (64, 1024, 1024), (2, 30_000, 256))
HELD_OUT = ((3, 700, 200), (24, 3000, 300), (100, 400, 200), (4, 12_000, 128))
JUDGED = ("output_tokens_per_s", "per_token_ms")


def estimate(model: str, load: Load, flags: list[str]) -> dict[str, float]:
    workload = "concurrency={},input={},output={}".format(*load)
    command = [sys.executable, "-m", "core", "plan", model, "--json", "--workload", workload, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr or done.stdout)
    return json.loads(done.stdout)["estimate"]


def measure(server: Server, load: Load, vocabulary: int) -> dict[str, float]:
    clients, prompt, reply = load
    lengths = {"input_tokens": (prompt, prompt), "output_tokens": (reply, reply)}
    workload = Workload(requests=clients, concurrency=clients, vocabulary=vocabulary, **lengths)
    figures = summarize(run(Target(server.address), workload, str(load)))
    if figures.failures:
        raise RuntimeError(f"requests failed: {figures.failures}")
    medians = {f"{name}_ms": figures.latency_ms[name]["p50"] for name in ("per_token", "first_token")}
    return {"output_tokens_per_s": figures.per_second["output_tokens"], **medians}


def compare(model: str, loads: tuple[Load, ...], tolerance: float, arguments: argparse.Namespace) -> Iterator[bool]:
    """Print a row for each load, and yield whether it is within the tolerance."""
    flags = shlex.split(arguments.flags)
    with serving(model, *flags) as server:
        for clients, *lengths in loads:
            load = (clients, *(max(each // arguments.shorten, 2) for each in lengths))
            expected = estimate(model, load, flags + [f"--gpu={arguments.gpu}"] * bool(arguments.gpu))
            measured = measure(server, load, arguments.vocabulary)
            errors = {name: expected[name] / value - 1 for name, value in measured.items()}
            cells = (f"{expected[name]:,.2f} / {measured[name]:,.2f} ({errors[name]:+.0%})" for name in measured)
            is_close = all(abs(errors[name]) <= tolerance for name in JUDGED)
            print(model, "{} x {} / {}".format(*load), *cells, "ok" if is_close else "MISS", sep=" | ", flush=True)
            yield is_close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="CHECKPOINT")
    parser.add_argument("--held-out", nargs="+", default=[], metavar="CHECKPOINT")
    parser.add_argument("--flags", default="", help="for both planning and serving; write --flags='--page-size 64'")
    parser.add_argument("--gpu", help="estimate for this profile, if core does not know the host's card")
    parser.add_argument("--shorten", type=int, default=1, metavar="N", help="divide all lengths by N, for a trial")
    parser.add_argument("--vocabulary", type=int, default=30_000, metavar="N", help="use only token ids below N")
    arguments = parser.parse_args()
    runs = [(each, USUAL, 0.15) for each in arguments.models] + [(each, HELD_OUT, 0.2) for each in arguments.held_out]
    if not runs:
        parser.error("name a checkpoint")

    print("Estimate / measurement: checkpoint | load | tokens a second | ms a token | ms to the first token")
    verdicts = []
    for model, loads, tolerance in runs:
        try:
            verdicts += compare(model, loads, tolerance, arguments)
        except (Exception, SystemExit):  # `serving` exits if its server does not start.
            traceback.print_exc()
            verdicts.append(False)
    print(f"{sum(verdicts)} of {len(verdicts)} within their tolerance")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
