"""Check the Triton backend's MXFP4 experts, and time them against the same experts in BF16, in CUDA graphs.

With --sweep, it also times the other tile settings of each GEMM. Kernels are compiled in parallel processes.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pkgutil import resolve_name
from typing import Any

import torch

from core.api import MXFP4, UNQUANTIZED, BuildContext, ExpertWeights, MoENeed, Weights
from core.api.kernels.launch import launches_early
from core.api.kernels.moe import TiledMoE
from core.api.kernels.products import Work
from core.backends import storage
from core.backends.triton.gemm.layers import make_products
from core.kernel_checks.graphs import capture
from core.ops import load_ops
from core.testing import MoECase
from core.testing.kernels.compile_only import compile_instead_of_launching

FORMATS = {each.name: each for each in storage.core_quant_methods()}
MODELS: dict[str, dict[str, Any]] = {
    "gpt-oss-120b": {"hidden": 2880, "intermediate": 2880, "experts": 128, "top_k": 4}
    | {"activation": "swiglu_oai", "swiglu_limit": 7.0, "bias": True},
    "v4-flash": {"hidden": 4096, "intermediate": 2048, "experts": 256, "top_k": 6, "swiglu_limit": 10.0},
    "tiny": {"hidden": 64, "intermediate": 32, "experts": 4, "top_k": 2},
}
GEMMS = ("gate_up", "down")


@dataclass(frozen=True)
class Variant:
    """A MoE layer's kernels for one token count. Without `tile_tokens` and `tiles`, the backend chooses them."""

    need: MoENeed
    tokens: int
    tile_tokens: int | None = None
    tiles: tuple[Any, ...] = ()
    """The configuration of each of `GEMMS`."""


@dataclass
class Layer:
    """The `Products` of a variant, with the kernel that runs them. It records what each GEMM is offered and given."""

    variant: Variant
    device: torch.device
    candidates: list[list[Any]] = field(default_factory=list)
    calls: tuple[list[Callable[[], Any]], ...] = field(default_factory=lambda: ([], []))
    is_recording: bool = False

    def __post_init__(self) -> None:
        need = self.variant.need
        context = BuildContext(
            device=self.device,
            dtype=getattr(torch, need.dtype),
            max_sequences=256,
            max_tokens=self.variant.tokens,
            context_length=self.variant.tokens,
            fused_ops=True,
            route=load_ops(fused=True).route,
            options={},
            choose=self._choose,
        )
        self._products = make_products(need, context)
        self.prepare = self._products.prepare
        self.kernel = TiledMoE(need, context, self)

    def _is_mine(self, tokens: int) -> bool:
        return tokens // 2 < self.variant.tokens <= tokens

    def _choose(self, shape: str, tokens: int, candidates: Any) -> Any:
        if not self._is_mine(tokens):
            return next(iter(candidates))
        self.candidates.append(list(candidates))
        return self.variant.tiles[len(self.candidates) - 1] if self.variant.tiles else self.candidates[-1][0]

    def tile_tokens(self, tokens: int) -> int:
        return self.variant.tile_tokens or self._products.tile_tokens(tokens)

    def plan(self, work: Work) -> Callable[..., Any]:
        product = self._products.plan(work)
        if self._is_mine(work.tokens):
            self.block_tokens = work.tile_tokens

        def run(*arguments: Any) -> Any:
            if self.is_recording:
                self.calls[0 if work.activation else 1].append(partial(product, *arguments))
            return product(*arguments)

        return run

    def ranked(self, rank: int) -> Variant:
        """Return the variant with each GEMM's candidate of this rank, or its last. Rank 0 is the backend's choice."""
        return replace(self.variant, tiles=tuple(each[min(rank, len(each) - 1)] for each in self.candidates))


def compile_only(variant: Variant) -> None:
    """Compile a variant's kernels into Triton's cache, in a process that never touches the GPU."""
    need = variant.need
    compile_instead_of_launching(need.device)
    kernel = Layer(variant, torch.device("cpu")).kernel
    matrix = torch.ones(64, 64, dtype=kernel.context.dtype)
    tensors = resolve_name(FORMATS[need.weight_format].quantize)(matrix)
    stand_in = Weights({name: each[None] for name, each in tensors.items()}, matrix[:1] if need.bias else None, dict)
    weights = kernel.prepare(ExpertWeights(stand_in, stand_in, 0, None))
    kernel.run(weights, matrix.new_empty(variant.tokens, need.hidden), torch.empty(variant.tokens, need.experts))


def microseconds(calls: list[Callable[[], Any]], device: torch.device) -> float:
    """Return the median time of a call, in a graph of all of them."""

    def run_all() -> None:
        for call in calls:
            call()

    replay, times = capture(run_all, device)[1], []
    if device.type != "cuda":
        return float("nan")
    for _ in range(3):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()  # The timed replay queues up behind this one, which hides the cost of launching it.
        start.record()
        replay()
        stop.record()
        stop.synchronize()
        times.append(1e3 * start.elapsed_time(stop) / len(calls))
    return statistics.median(times)


class Bench:
    """One layer of random experts, on which variants are checked and timed."""

    def __init__(self, need: MoENeed, token_counts: list[int], device: torch.device) -> None:
        self._device = device
        self._case = MoECase(Layer(Variant(need, 1), device).kernel, FORMATS[need.weight_format])
        self._check = self._case.checker_up_to(max(token_counts))
        # Calls rotate through routings, so that weights come from memory and not from the L2 cache.
        counts = {tokens: 1 if device.type != "cuda" else min(max(64 // tokens, 2), 32) for tokens in token_counts}
        self._inputs = {tokens: [self._case.inputs(tokens) for _ in range(count)] for tokens, count in counts.items()}

    def time(self, variant: Variant, by_gemm: bool = False) -> list[float]:
        """Check a variant, and return the layer's time. With `by_gemm`, those of each GEMM alone follow."""
        layer = Layer(variant, self._device)
        self._case.run = partial(layer.kernel.run, self._case.weights)
        self._check(variant.tokens)
        calls = [partial(self._case.run, *inputs) for inputs in self._inputs[variant.tokens]]
        times = [microseconds(calls, self._device)]
        if by_gemm:
            layer.is_recording = True
            for call in calls:
                call()
            times += [microseconds(each, self._device) for each in layer.calls]
        return times


def describe(tile: Any) -> str:
    extras = {"w": tile.warps, "k": tile.splits, "h": tile.halvings, "r": tile.registers}
    usual = {"w": 4, "k": 1, "h": 0, "r": 0}
    return f"{tile.rows}x{tile.columns}s{tile.stages}" + "".join(f"{k}{v}" for k, v in extras.items() if v != usual[k])


def alternatives(layer: Layer) -> Iterator[Layer]:
    """Yield `layer`, and the same with tiles of twice as many tokens."""
    yield layer
    yield Layer(replace(layer.variant, tile_tokens=2 * layer.block_tokens), layer.device)


def sweep(bench: Bench, layer: Layer, is_compiled: Callable[[Variant], bool]) -> Iterator[str]:
    """Vary one GEMM at a time, keeping the best so far of the other. Yields the lines of a report."""
    best = layer.ranked(0)
    for index, candidates in enumerate(layer.candidates):
        times: dict[Any, float] = {}
        for rank, tile in enumerate(candidates):
            if is_compiled(layer.ranked(rank)):
                try:
                    (times[tile],) = bench.time(
                        replace(best, tiles=(*best.tiles[:index], tile, *best.tiles[index + 1 :]))
                    )
                except Exception as error:
                    yield f"  FAILED {GEMMS[index]} {describe(tile)}: {str(error)[:150]}"
        if not times:
            return
        ranking = sorted(times, key=times.get)
        best = replace(best, tiles=(*best.tiles[:index], ranking[0], *best.tiles[index + 1 :]))
        yield f"  {GEMMS[index]:7} " + "  ".join(f"{describe(tile)} {times[tile]:.1f}" for tile in ranking)
    yield "  best {:.1f} (gate_up {:.1f}, down {:.1f})".format(*bench.time(best, by_gemm=True))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS)[:2], help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 512, 8192], help="powers of two")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--seconds", type=float, default=70, help="start no more of the sweep after this long")
    arguments = parser.parse_args()
    deadline, cpus = time.monotonic() + arguments.seconds, len(os.sched_getaffinity(0))
    launches_early()  # Forked workers need not import torch again, but cannot ask CUDA. This caches its answer.
    with multiprocessing.get_context("fork").Pool(max(cpus - 1, 1), torch.set_num_threads, (1,)) as pool:
        on_gpu = torch.cuda.is_available()
        device = torch.device("cuda" if on_gpu else "cpu")
        architecture = "sm{}{}".format(*torch.cuda.get_device_capability()) if on_gpu else "sm90"
        shared = {
            "device": architecture,
            "dtype": "bfloat16" if on_gpu else "float16",
            "routing": "softmax_renormalized",
        }
        needs = {
            (model, name): MoENeed(**shared, **MODELS[model], weight_format=name)
            for model in arguments.models
            for name in (UNQUANTIZED, MXFP4)
        }
        layers = {(*key, n): Layer(Variant(need, n), device) for key, need in needs.items() for n in arguments.tokens}
        swept = {key: list(alternatives(each)) for key, each in layers.items() if arguments.sweep and key[1] == MXFP4}
        variants = [each.ranked(0) for each in layers.values()]
        for turn in range(2):
            own = [each[turn] for each in swept.values()]
            variants += [each.ranked(rank) for each in own for rank in range(max(map(len, each.candidates)))]
        jobs = {each: pool.apply_async(compile_only if on_gpu else id, (each,)) for each in dict.fromkeys(variants)}

        def is_compiled(variant: Variant) -> bool:
            jobs[variant].wait(max(deadline - time.monotonic(), 0))
            return time.monotonic() < deadline

        benches = {key: Bench(need, arguments.tokens, device) for key, need in needs.items()}
        print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: microseconds for a layer (gate_up, down alone)")
        for model, tokens in product(arguments.models, arguments.tokens):
            try:
                plain, packed = (layers[model, name, tokens].ranked(0) for name in (UNQUANTIZED, MXFP4))
                is_compiled(plain), is_compiled(packed)
                slow, fast = benches[model, UNQUANTIZED].time(plain, True), benches[model, MXFP4].time(packed, True)
                times = "BF16 {:.1f} ({:.1f}, {:.1f})  MXFP4 {:.1f} ({:.1f}, {:.1f})".format(*slow, *fast)
                print(f"{model} {tokens}: {times}  {slow[0] / fast[0]:.2f}x ", *map(describe, packed.tiles), flush=True)
            except Exception as error:
                print(f"{model} {tokens}: FAILED {error!r}"[:1000], flush=True)
        if swept:
            print("Layer times by ROWSxCOLUMNS, s stages, w warps, k splits, h halvings, r registers")
        for turn, ((model, _, tokens), own) in product(range(2), swept.items()):
            print(f"{model} {tokens}, tiles of {own[turn].block_tokens} tokens", flush=True)
            for line in sweep(benches[model, MXFP4], own[turn], is_compiled):
                print(line, flush=True)


if __name__ == "__main__":
    main()
