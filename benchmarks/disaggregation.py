"""Soak test of two prefill and two decode workers behind the real `sglang-router`, on a tiny model.

While mixed requests run, one worker of each kind is killed and restarted. No client may hang, every reply must be one
that transformers allows, the restarted workers must serve again, and every page must return. Flags that are not listed
here go to `core serve`. Everything listens on the loopback interface.
"""

import argparse
import itertools
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from pathlib import Path
from threading import Event

from serving import PATIENCE_S, Server, receive, send, serving, tiny_model
from soak_cases import CONTEXT, MALFORMED, Case, make_cases, text_of
from transformers import AutoModelForCausalLM

POOL, CLIENTS, CASES, TIE = 768, 24, 200, 1e-4
NAME = "tiny"
KILLED_AT = {"prefill": 0.15, "decode": 0.4}
RESTARTED_BY = 0.65
"""The fractions of the requests at which a worker is killed, and at which the clients wait until both are back."""
ROUTER_FLAGS = """--pd-disaggregation --host 127.0.0.1 --prometheus-host 127.0.0.1 --policy random --log-level warn
    --worker-startup-check-interval 1 --health-check-interval-secs 1 --cb-timeout-duration-secs 2"""

say = partial(print, flush=True)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def get(server: Server, route: str) -> str:
    with closing(server.connect()) as connection:
        connection.request("GET", route)
        return receive(connection).read().decode()


def metric(server: Server, name: str) -> int:
    return int(sum(map(float, re.findall(rf"(?m)^\w+:{name}(?:{{.*}})? (\S+)$", get(server, "/metrics")))))


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(OSError, HTTPException):
            if condition():
                return
        time.sleep(0.2)
    raise TimeoutError(f"gave up waiting for {what}")


@dataclass
class Worker:
    """A worker that keeps its ports when it is restarted."""

    mode: str
    port: int
    bootstrap_port: int
    command: Sequence[str]
    stack: ExitStack
    server: Server = field(init=False)

    def start(self) -> None:
        ports = f"--port={self.port}", f"--disaggregation-bootstrap-port={self.bootstrap_port}"
        self.server = self.stack.enter_context(serving(*self.command, f"--disaggregation-mode={self.mode}", *ports))

    def kill_and_restart(self) -> None:
        os.kill(self.server.pid, signal.SIGKILL)
        say(f"killed a {self.mode} worker")
        wait_for(lambda: not Path(f"/proc/{self.server.pid}/fd/1").exists(), "the worker to die")
        self.start()
        say(f"restarted the {self.mode} worker")

    @property
    def router_flags(self) -> list[str]:
        bootstrap = [str(self.bootstrap_port)] if self.mode == "prefill" else []
        return [f"--{self.mode}", f"http://127.0.0.1:{self.port}", *bootstrap]


@contextmanager
def routing(command: str, workers: Sequence[Worker]) -> Iterator[Server]:
    port, metrics_port = free_ports(2)
    words = [*shlex.split(command), *ROUTER_FLAGS.split(), f"--port={port}", f"--prometheus-port={metrics_port}"]
    words += [word for each in workers for word in each.router_flags]
    environment = os.environ | {"NO_PROXY": "*", "no_proxy": "*", "HF_HUB_OFFLINE": "1"}
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            yield Server(f"127.0.0.1:{port}", process.pid, Path(log.name))
        except Exception:
            say(Path(log.name).read_text(errors="replace")[-2000:])
            raise
        finally:
            process.kill()


def wait_until_routed(router: Server, count: int) -> None:
    def healthy() -> int:
        return sum(each["is_healthy"] for each in json.loads(get(router, "/workers"))["workers"])

    wait_for(lambda: healthy() == count, "the router to find every worker healthy")


@dataclass
class Clients:
    """Sends the requests, and records how each ended."""

    router: Server
    cases: list[Case]
    outcomes: list[tuple[str, float]] = field(default_factory=list)
    texts: defaultdict[Case, set[str]] = field(default_factory=lambda: defaultdict(set))
    errors: Counter[str] = field(default_factory=Counter)

    def send(self, number: int) -> None:
        start = time.monotonic()
        try:
            outcome = self._exchange(random.Random(number))
        except TimeoutError:
            outcome = "hung"
        except (OSError, HTTPException, ValueError) as error:
            outcome = "failed"
            self.errors[re.sub(r"\d{4,}", "N", str(error))[:200]] += 1
        self.outcomes.append((outcome, time.monotonic() - start))

    def _exchange(self, rng: random.Random) -> str:
        case, kind, stream = rng.choice(self.cases), rng.random(), rng.random() < 0.5
        with closing(self.router.connect()) as connection:
            if kind < 0.03:
                send(connection, *rng.choice(MALFORMED))
                if (status := connection.getresponse().status) < 400:
                    return "accepted though malformed"
                return "malformed" if status < 500 else "malformed, and failed"
            send(connection, case.route, case.body(model=NAME, stream=stream))
            if kind < 0.1:
                time.sleep(rng.random() / 5)
                return "abandoned"
            content = receive(connection).read().decode()
        if stream and not content.rstrip().endswith("data: [DONE]"):
            raise ValueError("a stream was cut off")
        events = re.findall(r"(?m)^data: ({.*)$", content) if stream else [content]
        self.texts[case].add(text_of(list(map(json.loads, events))))
        return "answered"


def run(clients: Clients, workers: Sequence[Worker], requests: int) -> None:
    """Send all requests, killing and restarting the first worker of each kind on the way."""
    victims = {int(KILLED_AT[each.mode] * requests): each for each in reversed(workers)}
    numbers, all_back = itertools.count(), Event()
    restarts: list[Future[None]] = []

    def client() -> None:
        while (number := next(numbers)) < requests:
            if number in victims:
                restarts.append(threads.submit(victims[number].kill_and_restart))
            if number >= RESTARTED_BY * requests:
                all_back.wait()
            clients.send(number)

    with ThreadPoolExecutor(CLIENTS + len(victims)) as threads:
        running = [threads.submit(client) for _ in range(CLIENTS)]
        try:
            while len(restarts) < len(victims) and not any(each.done() for each in running):
                time.sleep(0.1)
            for each in restarts:
                each.result()
            wait_until_routed(clients.router, len(workers))
        finally:
            all_back.set()
        for each in running:
            each.result()


def findings(clients: Clients, workers: Sequence[Worker], model: Path) -> Iterator[tuple[bool, str]]:
    counts = Counter(outcome for outcome, _ in clients.outcomes)
    seconds = sorted(seconds for _, seconds in clients.outcomes)
    yield not counts["accepted though malformed"], ", ".join(f"{count} {name}" for name, count in counts.most_common())
    times = f"median {seconds[len(seconds) // 2]:.1f} s, longest {seconds[-1]:.1f} s"
    yield not counts["hung"], f"{counts['hung']} clients hung; {times}"
    # Only a request that is open when a worker dies, or is sent before the router notices, has cause to fail.
    yield counts["failed"] <= 4 * CLIENTS, f"{counts['failed']} requests failed: {dict(clients.errors.most_common(5))}"
    reference = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    wrong = [text for case, texts in clients.texts.items() for text in texts if case.shortfall(text, reference) > TIE]
    yield not wrong, f"{len(wrong)} of {sum(map(len, clients.texts.values()))} distinct replies are wrong"
    for each in workers:
        flushed = each.server.post(f"/flush_cache?timeout={PATIENCE_S // 2}")
        free = list(map(int, re.findall(r"(\d+) (?:tokens|state slots) are free", flushed)))
        slots = (json.loads(get(each.server, "/server_info"))["plan"]["kv"]["state"] or {}).get("slots")
        served, cached = (metric(each.server, name) for name in ("prompt_tokens_total", "cached_tokens_total"))
        is_sound = free == [POOL, *[slots] * bool(slots)] and served > 0
        is_sound &= "Traceback" not in each.server.log.read_text(errors="replace")
        yield is_sound, f"{each.mode} worker: {free} free of {POOL} tokens; {served} prompt tokens, {cached} cached"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", default="tcp", help="the transfer backend; for nixl on a CPU, set UCX_TLS=tcp")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--hybrid", action="store_true", help="serve a model with a recurrent layer")
    parser.add_argument("--router", default="sglang-router launch", help="the command that starts the router")
    arguments, flags = parser.parse_known_args()
    flags = [f"--max-total-tokens={POOL}", "--chunked-prefill-size=64", "--device=cpu", "--dtype=float32", *flags]
    flags += [f"--served-model-name={NAME}", f"--disaggregation-transfer-backend={arguments.transport}"]
    with tiny_model(CONTEXT, hybrid=arguments.hybrid, head_dim=32) as model, ExitStack() as stack:
        ports, command = iter(free_ports(8)), [str(model), *flags]
        workers = [Worker(mode, next(ports), next(ports), command, stack) for mode in KILLED_AT for _ in range(2)]
        with ThreadPoolExecutor() as threads:
            list(threads.map(Worker.start, workers))
        with routing(arguments.router, workers) as router:
            wait_until_routed(router, len(workers))
            say(f"the router is up, with the transfer backend {arguments.transport}")
            run(clients := Clients(router, make_cases(CASES)), workers, arguments.requests)
            results = list(findings(clients, workers, model))
    for passed, text in results:
        say(f"{'ok  ' if passed else 'FAIL'} {text}")
    sys.exit(not all(passed for passed, _ in results))


if __name__ == "__main__":
    main()
