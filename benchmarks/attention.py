"""Time every installed attention backend on one layer, on this GPU. Their priorities follow these figures."""

import argparse
from dataclasses import replace
from pkgutil import resolve_name

import torch
from triton.testing import do_bench, do_bench_cudagraph

from core.api import PAGED, AttentionNeed, BuildContext
from core.ops import load_ops
from core.planning.registry import discover
from core.testing import AttentionCase

# Sequences, and the queries and length of each.
BATCHES = {
    "decode": [(1, 1, 1024), (1, 1, 16384), (8, 1, 1024), (32, 1, 4096), (64, 1, 1536), (256, 1, 700)],
    "prefill": [(1, 1024, 1024), (8, 1024, 1024), (1, 4096, 4096), (8, 128, 4224)],
}


def microseconds(kernel: object, case: AttentionCase, captured: bool) -> float:
    out = case.queries.new_empty(case.queries.shape)
    kernel.plan(replace(case.host, captured=captured))
    timer = do_bench_cudagraph if captured else do_bench
    return 1e3 * timer(lambda: kernel.run(case.queries, case.cache, case.batch, out), rep=10, return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--head-dim", type=int, default=128)
    shape = vars(parser.parse_args())

    registry = discover()
    backends = [each.backend for each in registry.of_kind("attention") if each.backend.auto_on_gpu]
    context = BuildContext(
        device=torch.device("cuda"),
        dtype=torch.bfloat16,
        max_sequences=256,
        max_tokens=8192,
        context_length=16384,
        fused_ops=True,
        route=load_ops(fused=True).route,
        options={name: flag.default for name, flag in registry.flags.items()},
    )
    print(torch.cuda.get_device_name(), "microseconds:", *(backend.name for backend in backends))
    for phase, batches in BATCHES.items():
        need = AttentionNeed(
            device="sm{}{}".format(*torch.cuda.get_device_capability()),
            dtype="bfloat16",
            phase=phase,
            scale=shape["head_dim"] ** -0.5,
            kv_dtype="bfloat16",
            kv_layout=PAGED,
            page_size=16,
            **shape,
        )
        kernels = [resolve_name(backend.factory)(need, context) for backend in backends]
        for sequences, queries, length in batches:
            case = AttentionCase(
                need, context, resolve_name(registry.layouts[PAGED].factory), [(queries, length)] * sequences
            )
            times = "".join(f"{microseconds(kernel, case, phase == 'decode'):10.1f}" for kernel in kernels)
            print(f"{phase:8}{sequences:4} x {queries:4} of {length:5}{times}")


if __name__ == "__main__":
    main()
