"""Time what a trainer that shares the GPU waits for: releasing memory, resuming it, and an update from GPU tensors.

The first cycle discards the weights and sends them again, and the second keeps them in host memory. After each, the
engine must answer as it did at the start.
"""

import argparse
import math
import time
import traceback
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

import torch
from safetensors.torch import load_file

from core import Engine, Output, SamplingParams


class Bench:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.device = engine, "cuda" if engine.plan.on_gpu else "cpu"
        self.expected = self.answers()

    def answers(self) -> list[Output]:
        """Run prompts of several lengths, so that both the prefill graphs and the decode graphs are replayed."""
        vocabulary = self.engine.plan.model.vocab_size
        prompts = [[(97 * n + 31 * i) % vocabulary for i in range(5 + 13 * n)] for n in range(8)]
        return self.engine.generate(prompts, SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0))

    def check(self) -> None:
        """Compare each answer up to where it first differs. Rounding may tip a token, but wrong weights change all."""
        pairs = [
            pair
            for old, new in zip(self.expected, self.answers(), strict=True)
            for pair in takewhile(
                lambda each: each[0].token == each[1].token, zip(old.logprobs, new.logprobs, strict=True)
            )
        ]
        total = sum(len(each.token_ids) for each in self.expected)
        gap = max((abs(old.value - new.value) for old, new in pairs), default=math.inf)
        print(f"  {len(pairs)} of {total} tokens are as before, and their logprobs differ by at most {gap:.1e}")
        if len(pairs) < total / 4 or gap > 0.2:
            raise RuntimeError("the answers have changed")

    def used_gib(self) -> float:
        """Return all that is in use on the GPU, the CUDA context included, or else this process's resident memory."""
        if self.device == "cpu":
            return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**30
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**30

    def timed(self, name: str, call: Callable[[], None]) -> float:
        """Time a call. Each of the engine's returns only once the device has finished."""
        start = time.perf_counter()
        call()
        print(f"  {name}: {(seconds := time.perf_counter() - start):.2f} s", flush=True)
        return seconds

    def release(self, backup: bool) -> None:
        before = self.used_gib()
        self.timed("release", lambda: self.engine.release_memory_occupation(backup_weights=backup))
        print(f"  in use: {before:.2f} GiB, then {self.used_gib():.2f}; {1 - self.used_gib() / before:.1%} freed")

    def with_an_update(self) -> None:
        engine, weights = self.engine, self.engine.plan.weights
        self.release(backup=False)
        tensors = {}
        for file in weights.files:
            tensors |= load_file(Path(weights.source.folder, file), self.device)
        seconds = self.timed("resume the weights", lambda: engine.resume_memory_occupation(["weights"]))
        size = sum(each.nbytes for each in tensors.values()) / 2**30
        for name in ("first", "second"):
            self.timed(f"{name} update from {size:.1f} GiB on the device", lambda: engine.update_weights(tensors))
        tensors.clear()
        seconds += self.timed("resume the KV cache", engine.resume_memory_occupation)
        print(f"  resume in all: {seconds:.2f} s")
        self.check()

    def with_a_backup(self) -> None:
        self.release(backup=True)
        self.timed("resume", self.engine.resume_memory_occupation)
        self.check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--context-length", type=int)
    parser.add_argument("--max-running-requests", type=int)
    parser.add_argument("--no-backup", action="store_true", help="skip the second cycle, which pins host memory")
    args = parser.parse_args()

    start = time.perf_counter()
    limits = {name: value for name in ("context_length", "max_running_requests") if (value := getattr(args, name))}
    bench = Bench(engine := Engine(args.model, enable_memory_saver=True, **limits))
    graphs = len(engine.plan.graph_batch_sizes), len(engine.plan.graph_token_counts)
    print(f"started in {time.perf_counter() - start:.0f} s, with {graphs[0]} decode and {graphs[1]} prefill graphs")
    failures = 0
    for cycle in (bench.with_an_update, bench.with_a_backup)[: 1 if args.no_backup else 2]:
        print(f"{cycle.__name__.replace('_', ' ')}:", flush=True)
        try:
            cycle()
        except Exception:
            traceback.print_exc()
            failures += 1
    raise SystemExit(failures)


if __name__ == "__main__":
    main()
