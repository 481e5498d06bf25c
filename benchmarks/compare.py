"""Benchmark core and then SGLang on one model, and print the ratios. SGLang runs from its own environment."""

import argparse
import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import fmean

import httpx
import msgspec

from core.bench.client import Target, run
from core.bench.figures import Figures, summarize
from core.bench.workload import Workload
from core.planning.wording import table

WORKLOADS = {
    "single": Workload(concurrency=1, requests=2, input_tokens=(1024, 1024), output_tokens=(256, 256)),
    "batch": Workload(concurrency=64, requests=64, input_tokens=(1024, 1024), output_tokens=(1024, 1024)),
    "crowd": Workload(concurrency=256, requests=384, input_tokens=(100, 1024), output_tokens=(50, 400)),
    "prefill": Workload(concurrency=4, requests=12, input_tokens=(8192, 8192), output_tokens=(1, 1)),
    "prefix": Workload(
        concurrency=32, requests=96, input_tokens=(128, 128), output_tokens=(64, 64), shared_prefix=4096
    ),
}
SCORED_PROMPTS, SCORED_TOKENS = (7, 130, 1100, 3000), 32


@contextmanager
def launched(command: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, f"--port={port}"], stdout=log, stderr=log, start_new_session=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
    ):
        try:
            while not is_healthy(http):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()}\n{shlex.join(command)} did not start")
                time.sleep(0.1)
            yield http
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_healthy(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False


def measure(http: httpx.Client, name: str) -> Figures:
    figures = summarize(run(Target(str(http.base_url)), WORKLOADS[name], seed=name))
    if figures.failures:
        sys.exit(f"requests of {name} failed: {figures.failures}")
    return figures


def logprobs(http: httpx.Client, tokens: list[int], more: int) -> dict:
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": more}
    body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    return http.post("/generate", json=body).raise_for_status().json()["meta_info"]


def continuations(http: httpx.Client) -> Iterator[tuple[list[int], list[float]]]:
    """Generate from a few random prompts. Yield each full token sequence, and the logprobs of its generated tokens."""
    for length in SCORED_PROMPTS:
        prompt = random.Random(length).choices(range(300, 30_000), k=length)
        values, tokens, _ = zip(*logprobs(http, prompt, SCORED_TOKENS)["output_token_logprobs"], strict=True)
        yield [*prompt, *tokens], list(values)


def gaps(http: httpx.Client, text: list[int], claimed: list[float]) -> list[float]:
    """Score a token sequence on this server, and return how far its last logprobs are from the `claimed` ones."""
    scored = logprobs(http, text, 1)["input_token_logprobs"][-len(claimed) :]
    return [abs(value - entry[0]) for value, entry in zip(claimed, scored, strict=True)]


def rows(results: dict[str, dict], names: list[str]) -> Iterator[list[str]]:
    def row(title: str, ours: float, theirs: float) -> list[str]:
        return [title, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"]

    yield row("seconds to start", *(each["start_seconds"] for each in results.values()))
    for name in names:
        counted, both = "input" if name == "prefill" else "output", [each[name] for each in results.values()]
        yield row(f"{name}: {counted} tokens a second", *(each.per_second[f"{counted}_tokens"] for each in both))
        yield row(f"{name}: median ms to a first token", *(each.latency_ms["first_token"]["p50"] for each in both))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder, with 30,000 tokens or more in its vocabulary")
    parser.add_argument("--sglang", default="sglang serve", metavar="COMMAND", help="with any flags for SGLang alone")
    parser.add_argument("--flags", default="", help="for both servers, as in --flags='--tp-size 8'")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    arguments = parser.parse_args()

    flags = ["--model-path", arguments.model, *shlex.split(arguments.flags)]
    commands = {"core": [sys.executable, "-m", "core", "serve"], "sglang": shlex.split(arguments.sglang)}
    results, texts = {}, []
    for server, command in commands.items():
        start = time.perf_counter()
        with launched(command + flags) as http:
            results[server] = {"start_seconds": time.perf_counter() - start}
            results[server] |= {name: measure(http, name) for name in arguments.workloads}
            texts = texts or list(continuations(http))
            results[server]["gap"] = fmean(gap for text in texts for gap in gaps(http, *text))
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(results)))
        return
    print(*table(list(rows(results, arguments.workloads)), ["", "core", "SGLang", "ratio"]), sep="\n")
    print(f"SGLang's log-probabilities of core's tokens differ by {results['sglang']['gap']:.3f} on average")


if __name__ == "__main__":
    main()
