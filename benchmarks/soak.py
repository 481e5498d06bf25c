"""Soak test: send mixed HTTP requests to a tiny model whose KV pool is too small for them all.

A fifth of the requests are abandoned or malformed. Each of the rest must get the same tokens as when it runs alone,
except at ties. Afterwards no KV page or state slot may be leaked, and no process may have grown by 5% since the first
thousand requests. Flags that are not listed here go to `core serve`.
"""

import argparse
import itertools
import json
import math
import random
import re
import select
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from threading import Lock

import torch
from serving import Server, receive, send, serving, tiny_model
from soak_cases import CONTEXT, MALFORMED, Case, make_cases, text_of
from transformers import AutoModelForCausalLM

POOL, CLIENTS = 1024, 48
HYBRID_POOL, STATE_SLOTS = 512, 10
"""The hybrid model is rarely preempted in the larger pool. The slots are few enough for snapshots to be evicted."""
SETTLED_AFTER, MAX_GROWTH, MAX_ERRORS = 1000, 0.05, 20
PROGRESS_S = 20
TIES = {"float32": 1e-4, "bfloat16": 0.25}
"""Logits closer than this count as tied.

BF16 rounds a logit near 4 to the nearest 0.03, and two layers of rounding come before that.
"""

Finding = tuple[bool, str]
say = partial(print, flush=True)


@dataclass
class Soak:
    server: Server
    cases: list[Case]
    counts: Counter[str] = field(default_factory=Counter)
    texts: defaultdict[Case, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    errors: list[str] = field(default_factory=list)
    settled_mib: dict[str, float] = field(default_factory=dict)
    lock: Lock = field(default_factory=Lock)

    def run(self, requests: float, seconds: float) -> None:
        start, numbers = time.monotonic(), itertools.count(1)

        def client() -> None:
            with closing(self.server.connect()) as connection:
                while (number := next(numbers)) <= requests and time.monotonic() < start + seconds:
                    self._request(connection, number)
                    if len(self.errors) >= MAX_ERRORS:
                        break

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = {pool.submit(client) for _ in range(CLIENTS)}
            while clients:
                clients = wait(clients, PROGRESS_S).not_done
                with self.lock:
                    say(f"{time.monotonic() - start:4.0f} s: {dict(self.counts)}, {len(self.errors)} errors")

    def _request(self, connection: HTTPConnection, number: int) -> None:
        try:
            if number == SETTLED_AFTER:
                self.settled_mib = self.server.resident_mib()
            {0: self._malform, 5: self._abandon}.get(number % 10, self._complete)(connection, random.Random(number))
        except Exception as error:
            self.errors.append(f"request {number}: {error!r}")
            connection.close()

    def _complete(self, connection: HTTPConnection, rng: random.Random) -> None:
        case, stream = rng.choice(self.cases), rng.random() < 0.5
        salt = {"cache_salt": str(rng.random())} if rng.random() < 0.1 else {}
        send(connection, case.route, case.body(stream=stream, **salt))
        parts = [each.removeprefix(b"data: ") for each in receive(connection).read().strip().split(b"\n\n")]
        if stream and parts.pop() != b"[DONE]":
            raise ValueError("the stream was cut short")
        replies = list(map(json.loads, parts))
        text, meta = text_of(replies), replies[-1].get("meta_info", {})
        with self.lock:
            self.texts[case][text] += 1
            self.counts["completed"] += 1
            # Only /generate reports these.
            self.counts["preempted"] += bool(meta.get("num_retractions"))
            self.counts["cache hits"] += bool(meta.get("cached_tokens"))

    def _abandon(self, connection: HTTPConnection, rng: random.Random) -> None:
        """Send a request and disconnect early: mid-stream, or while waiting for a non-streaming response."""
        case, stream = rng.choice(self.cases), rng.random() < 0.5
        send(connection, case.route, replace(case, max_tokens=CONTEXT - len(case.prompt)).body(stream=stream))
        if stream:
            with receive(connection) as response:
                while response.read1() and rng.random() < 0.8:
                    pass
        else:
            select.select([connection.sock], [], [], rng.uniform(0.001, 0.05))
        connection.close()
        with self.lock:
            self.counts["abandoned"] += 1

    def _malform(self, connection: HTTPConnection, rng: random.Random) -> None:
        route, content = rng.choice(MALFORMED)
        send(connection, route, content)
        (response := connection.getresponse()).read()
        if not 400 <= response.status < 500:
            raise ValueError(f"{content[:40]!r} got the status {response.status}")
        with self.lock:
            self.counts["malformed"] += 1

    def check_load(self) -> Finding:
        return bool(self.counts["preempted"] and self.counts["cache hits"]), "it must preempt, and hit the prefix cache"

    def check_memory(self) -> Finding:
        if not self.settled_mib:
            return False, f"not measured, with fewer than {SETTLED_AFTER:,} requests"
        now = self.server.resident_mib()
        growths = {name: now[name] / before - 1 for name, before in self.settled_mib.items()}
        described = [f"{name} {now[name]:.1f} MiB, {growth:+.2%}" for name, growth in growths.items()]
        return max(growths.values()) < MAX_GROWTH, "; ".join(described)

    def check_pages(self, pool: int) -> Finding:
        free = int(re.findall(r"(\d+) tokens are free", self.server.post("/flush_cache?timeout=60"))[0])
        return free == pool, f"{free} of {pool} tokens are free"

    def check_state_slots(self) -> Finding:
        free = int(re.findall(r"(\d+) state slots are free", self.server.post("/flush_cache?timeout=60"))[0])
        return free == STATE_SLOTS, f"{free} of {STATE_SLOTS} are free"

    def check_tokens(self, model: Path, dtype: str) -> Finding:
        """Check each reply against transformers, and against the same request run alone.

        If every token of two texts is within a tie of transformers' best, the texts can diverge only at a tie.
        """
        say(f"Sending each of {len(self.texts):,} different requests alone")
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        outcomes, wrong, worst = Counter({"as alone": 0, "parted at a tie": 0, "wrong": 0}), [], 0.0
        for case, texts in self.texts.items():
            alone = text_of([json.loads(self.server.post(case.route, case.body(cache_salt=f"alone {case.seed}")))])
            shortfalls = {text: case.shortfall(text, reference) for text in {alone, *texts}}
            worst = max(worst, *shortfalls.values())
            # In BF16, rounding shifts the probabilities enough to change a seeded sample. In float32 it must repeat.
            may_diverge = not case.sampling["temperature"] or dtype != "float32"
            for text, count in texts.items():
                if max(shortfalls[text], shortfalls[alone]) < TIES[dtype] and (text == alone or may_diverge):
                    outcomes["as alone" if text == alone else "parted at a tie"] += count
                else:
                    outcomes["wrong"] += count
                    wrong.append(f"\n  {case} gave {text!r}, and {alone!r} alone")
        summary = f"{dict(outcomes)}; at worst a logit {worst:.2g} short, where a tie is {TIES[dtype]:g}"
        return bool(self.texts) and not wrong, summary + "".join(wrong[:5])

    def check_errors(self) -> Finding:
        _, traceback_begins, rest = self.server.log.read_text(errors="replace").partition("Traceback")
        errors = self.errors[:5] + ([f"the server logged: Traceback{rest[:3000]}"] if traceback_begins else [])
        return not errors, "\n  ".join([f"{len(self.errors)} requests failed", *errors])


def passes(name: str, check: Callable[[], Finding]) -> bool:
    """Run one check and print its result. A check that raises counts as failed, and does not stop the others."""
    try:
        passed, detail = check()
    except Exception:
        passed, detail = False, f"it could not be checked\n{traceback.format_exc()}"
    say(f"{'ok  ' if passed else 'FAIL'} {name}: {detail}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--requests", type=int, default=20_000)
    length.add_argument("--seconds", type=float, help="send requests for this long instead")
    parser.add_argument("--different", type=int, default=2000, help="how many different ones they are drawn from")
    parser.add_argument("--dtype", choices=TIES, default="float32")
    parser.add_argument("--hybrid", action="store_true", help="serve a model that has a recurrent layer")
    arguments, flags = parser.parse_known_args()
    torch.set_num_threads(1)

    pool = HYBRID_POOL if arguments.hybrid else POOL
    limits = [f"--max-total-tokens={pool}", "--max-running-requests=32", "--chunked-prefill-size=96", "--page-size=4"]
    limits += [f"--max-mamba-cache-size={STATE_SLOTS}", "--mamba-track-interval=64"] * arguments.hybrid
    say("Starting the server")
    with (
        tiny_model(CONTEXT, hybrid=arguments.hybrid) as model,
        serving(model, f"--dtype={arguments.dtype}", *limits, *flags) as server,
    ):
        say(server.log.read_text(errors="replace"))
        soak = Soak(server, make_cases(arguments.different))
        soak.run(math.inf if arguments.seconds else arguments.requests, arguments.seconds or math.inf)
        checks = {
            "errors": soak.check_errors,
            "load": soak.check_load,
            "memory": soak.check_memory,
            "pages": partial(soak.check_pages, pool),
            **({"state slots": soak.check_state_slots} if arguments.hybrid else {}),
            "tokens": partial(soak.check_tokens, model, arguments.dtype),
        }
        failed = [name for name, check in checks.items() if not passes(name, check)]
        say(f"FAILED: {', '.join(failed)}" if failed else "PASSED")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
