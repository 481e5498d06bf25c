"""Send costly requests to a tiny model on a CPU, and measure what each does to the server and to another stream.

Each case runs at a tenth of its size, and then at full size. It passes if it is served, or refused by name, while the
other stream's longest gap stays under half a second, and if neither time nor memory grows faster than its size. The
time that counts is the HTTP process's CPU time, because the model's own attention is quadratic.
"""

import argparse
import json
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path

import bounded_cases as cases
import torch
import transformers
from safetensors.torch import load_file, save_file
from serving import Server, receive, send, serving, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from core.models.gemma.tiny import GEMMA3N_TOWERS
from core.testing.models import write_checkpoint
from core.testing.models.families import VOCAB

CONTEXT, SOFT_FILE_LIMIT, DRAIN_S = 32_768, 1024, 1
MAX_GAP_S = 0.5
NOISE_S, NOISE_MIB = 0.1, 8
"""Added to the smaller run's figures before they are multiplied by ten, since it may measure next to nothing."""
TEXT_CASES = {
    "n 128, 32,000 tokens, top 100": cases.endless_logprobs,
    "n 16, 500 tokens, top 100": cases.many_logprobs,
    "paused reader, n 16, top 20": cases.paused_reader,
    "streamed echo of 8,000, top 100": cases.streamed_echo,
    "6 schemas of 2,000 patterns": cases.abandoned_schemas,
    "6 /tokenize calls of 8 MB": cases.huge_tokenize,
    "16,000 tool results": cases.tool_results,
    "1,300 clients": cases.many_clients,
}
AUDIO_CASE, STOP_CASE, NAN_CASE = "12 silent clips, n 128", "SIGTERM during tool results", "one NaN weight"

say = partial(print, flush=True)


@dataclass
class Cost:
    seconds: float = 0.0
    cpu: float = 0.0
    """The HTTP process's CPU seconds."""
    gap: float = 0.0
    """The longest time between two events of the other stream."""
    health: float = 0.0
    """The slowest health check. A gap that is much longer is the engine's, not the HTTP process's."""
    mib: float = 0.0
    """How far the resident memory of the server's processes rose."""


@contextmanager
def measured(server: Server) -> Iterator[Cost]:
    """Keep another stream running during the block, and fill in the block's `Cost`."""
    cost, ended = Cost(), threading.Event()

    def listen() -> None:
        while not ended.is_set():
            before = time.monotonic()
            if not response.readline():
                raise HTTPException("the other stream ended early")
            cost.gap = max(cost.gap, time.monotonic() - before)

    def weigh() -> None:
        while not ended.wait(0.1):
            cost.mib = max(cost.mib, sum(server.resident_mib().values()) - resident)

    def check_health() -> None:
        with closing(server.connect()) as checker:
            while not ended.wait(0.05):
                before = time.monotonic()
                checker.request("GET", "/health")
                receive(checker).read()
                cost.health = max(cost.health, time.monotonic() - before)

    with closing(server.connect()) as connection, ThreadPoolExecutor() as pool:
        send(connection, cases.COMPLETIONS, {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True, "stream": True})
        (response := receive(connection)).readline()
        resident, cpu, start = sum(server.resident_mib().values()), server.http_cpu_seconds(), time.monotonic()
        watchers = list(map(pool.submit, [listen, weigh, check_health]))
        try:
            yield cost
        finally:
            cost.seconds, cost.cpu = time.monotonic() - start, server.http_cpu_seconds() - cpu
            ended.set()
        for each in watchers:
            each.result()


def run_case(server: Server, name: str, make_client: Callable[[float], cases.Client]) -> bool:
    costs = []
    try:
        for client in map(make_client, (0.1, 1.0)):
            with measured(server) as cost:
                outcome = client(server)
            costs.append(cost)
    except (HTTPException, OSError) as error:
        return report(name, False, repr(error))
    small, full = costs
    is_linear = full.cpu <= 10 * (small.cpu + NOISE_S) and full.mib <= 10 * (small.mib + NOISE_MIB)
    gap = max(small.gap, full.gap)
    figures = f"gap {gap:.2f} s, health {max(small.health, full.health):.2f} s; "
    figures += f"wall {small.seconds:.2f} -> {full.seconds:.2f} s; "
    figures += f"CPU {small.cpu:.2f} -> {full.cpu:.2f} s; +{small.mib:.0f} -> +{full.mib:.0f} MiB"
    return report(name, gap < MAX_GAP_S and is_linear, f"{figures}\n{'':39}{outcome}")


def report(name: str, passed: bool, figures: str) -> bool:
    say(f"{'ok  ' if passed else 'FAIL'} {name:33} load {os.getloadavg()[0]:.1f}; {figures}")
    return passed


def stops_in_time(server: Server) -> bool:
    history = cases.tool_history(1.0)
    with ExitStack() as stack:
        for _ in range(3):
            send(stack.enter_context(closing(server.connect())), cases.CHAT, history)
        os.kill(server.pid, signal.SIGTERM)
        start = time.monotonic()
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        seconds = time.monotonic() - start
    return report(STOP_CASE, seconds < DRAIN_S + 5, f"exited in {seconds:.2f} s, with --drain-timeout {DRAIN_S}")


def admits_to_nan(folder: Path) -> bool:
    tensors = load_file(path := folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(tensors, path)
    with started(folder, "--skip-tokenizer-init") as server, closing(server.connect()) as connection:
        connection.request("GET", "/health")
        status = connection.getresponse().status
        lines = [line for line in server.log.read_text().splitlines() if "can answer nothing" in line]
    return report(NAN_CASE, status == 503 and bool(lines), f"/health {status}; logged {lines}")


@contextmanager
def started(folder: Path, *flags: str) -> Iterator[Server]:
    """Start a server under the usual soft limit on open files."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT_FILE_LIMIT, hard))
    with serving(folder, "--device=cpu", f"--drain-timeout={DRAIN_S}", *flags) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        yield server


@contextmanager
def audio_model() -> Iterator[Path]:
    """Yield the folder of a tiny Gemma 3n with an audio encoder."""
    names = {f"{name}_token": f"[{name}]" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}
    pieces = {token: chr(token) for token in range(VOCAB)} | {GEMMA3N_TOWERS[f"{k}_id"]: v for k, v in names.items()}
    letters = Tokenizer(models.BPE({piece: token for token, piece in pieces.items()}, []))
    letters.decoder = decoders.Fuse()
    template = "{% for message in messages %}{% for part in message.content %}[audio]{% endfor %}{% endfor %}<model>"
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(folder := Path(name), "gemma3n-with-towers")
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = CONTEXT
        (folder / "config.json").write_text(json.dumps(config))
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=letters, extra_special_tokens=names, chat_template=template
        ).save_pretrained(folder)
        yield folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    words = parser.parse_args().words

    def chosen(name: str) -> bool:
        return not words or any(word in name for word in words)

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Leave a core for the HTTP process, as a GPU would.
    passed = []
    with tiny_model(CONTEXT, sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"~"}), head_dim=16) as folder:
        if any(map(chosen, [*TEXT_CASES, STOP_CASE])):
            with started(folder) as server:
                passed += [run_case(server, name, case) for name, case in TEXT_CASES.items() if chosen(name)]
                passed += [stops_in_time(server)] if chosen(STOP_CASE) else []
        passed += [admits_to_nan(folder)] if chosen(NAN_CASE) else []
    if chosen(AUDIO_CASE):
        with audio_model() as folder, started(folder, "--enable-multimodal") as server:
            passed.append(run_case(server, AUDIO_CASE, cases.silent_clips))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
