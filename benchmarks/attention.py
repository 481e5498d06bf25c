"""Time every installed attention backend on one layer, on this GPU. The backends' priorities are based on this."""

import argparse
import time
from dataclasses import replace
from pkgutil import resolve_name

import torch
from triton.testing import do_bench, do_bench_cudagraph

from core.api import E4M3, LATENT, PAGED, AttentionNeed, BuildContext
from core.ops import load_ops
from core.planning.inputs.plugins.registry import discover
from core.testing import AttentionCase

# Each batch is (sequences, query tokens per sequence, KV length per sequence).
BATCHES = {
    "decode": [(1, 1, 1024), (1, 1, 16384), (8, 1, 1024), (32, 1, 4224), (64, 1, 1536), (256, 1, 700)],
    "prefill": [(1, 1024, 1024), (8, 1024, 1024), (1, 8192, 8192), (8, 128, 4224), (8, 16, 4224)],
}
# One layer of Qwen3-8B, and one of DeepSeek-V3 at TP 8.
LAYERS = {
    "gqa": {"kv_layout": PAGED, "kv_heads": 8, "group_size": 4, "head_dim": 128},
    "mla": {
        "kv_layout": LATENT,
        "kv_heads": 1,
        "group_size": 16,
        "head_dim": 192,
        "latent_dim": 512,
        "rope_dim": 64,
        "value_dim": 128,
    },
}


def microseconds(kernel: object, case: AttentionCase, captured: bool) -> str:
    """Time one attention call on the GPU, and also on the host if it is not captured in a CUDA graph."""
    out = case.new_out()
    kernel.plan(replace(case.host, captured=captured))
    if captured:
        return f"{1e3 * do_bench_cudagraph(lambda: case.run(kernel, out), rep=2, return_mode='median'):.1f}"
    device = 1e3 * do_bench(lambda: case.run(kernel, out), warmup=2, rep=10, return_mode="median")
    start = time.perf_counter()
    for _ in range(20):
        case.run(kernel, out)
    return f"{device:.0f} (host {(time.perf_counter() - start) / 20 * 1e6:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=LAYERS, default="gqa")
    parser.add_argument("--kv-heads", type=int)
    parser.add_argument("--group-size", type=int, help="for MLA, the number of heads")
    parser.add_argument("--head-dim", type=int)
    parser.add_argument("--kv-dtype", choices=["bfloat16", E4M3], default="bfloat16")
    parser.add_argument("--page-size", type=int, default=16)
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    layer = LAYERS[given["variant"]] | given

    registry = discover()
    backends = [each.backend for each in registry.of_kind("attention") if each.backend.auto_on_gpu]
    make_cache = resolve_name(registry.layouts[layer["kv_layout"]].factory)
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
    for phase, batches in BATCHES.items():
        device = "sm{}{}".format(*torch.cuda.get_device_capability())
        need = AttentionNeed(device=device, dtype="bfloat16", phase=phase, scale=layer["head_dim"] ** -0.5, **layer)
        fitting = [each for each in backends if any(not offer.objections(need) for offer in each.offers)]
        kernels = [resolve_name(backend.factory)(need, context) for backend in fitting]
        print(f"{torch.cuda.get_device_name()}, microseconds".ljust(30), *(f"{each.name:>18}" for each in fitting))
        for sequences, queries, length in batches:
            case = AttentionCase(need, context, make_cache, [(queries, length)] * sequences)
            times = (f"{microseconds(kernel, case, phase == 'decode'):>18}" for kernel in kernels)
            print(f"{phase:8}{sequences:4} x {queries:4} of {length:5}".ljust(30), *times)


if __name__ == "__main__":
    main()
