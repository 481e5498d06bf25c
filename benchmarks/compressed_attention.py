"""Check and time one layer of each kind of DeepSeek-V4-Flash's attention on this GPU, with the `dsv4` backend."""

import argparse
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

from core.kernel_checks import CompressedCase
from core.kernel_checks.timing import seconds_a_call
from core.testing.kernels import DEVICE, HALF, attention_need, make_kernel
from core_attn_dsv4 import core_attention_backends
from core_attn_dsv4.factory import make_cache

FLASH = {"group_size": 64, "head_dim": 512, "rope_dim": 64, "window": 128}
LAYERS = {
    "indexed": {"compress_ratio": 4, "index_topk": 512, "index_heads": 64, "index_dim": 128},
    "compressed": {"compress_ratio": 128},
    "window": {},
}
# Each batch is (phase, sequences, queries of each, length of each).
BATCHES = [
    ("decode", 1, 1, 1024),
    ("decode", 1, 1, 8192),
    ("decode", 1, 1, 65536),
    ("decode", 16, 1, 4096),
    ("decode", 64, 1, 1024),
    ("verify", 1, 4, 4096),
    ("prefill", 1, 2048, 2048),
    ("prefill", 1, 8192, 8192),
]
TINY = {"group_size": 2, "head_dim": 32, "rope_dim": 8, "window": 8}
TINY_BATCHES = [("decode", 1, 1, 8), ("prefill", 1, 4, 4)]
_CALLS_IN_A_GRAPH = 20


def measure(layer: dict[str, Any], phase: Any, sequences: int, queries: int, length: int) -> str:
    """Compare a step with the formula, and return the time of its compressors, indexer and attention."""
    backend, _, layout = core_attention_backends()
    need = attention_need(phase, HALF, 1, variant="compressed", kv_layout=layout.name, **layer)
    kernel, in_graph = make_kernel(backend, need), phase != "prefill"
    case = CompressedCase(need, kernel.context, make_cache, [(queries, length)] * sequences)
    case.check(kernel, replay=in_graph)
    kernel.plan(replace(case.host, captured=in_graph))
    calls = [partial(case.run, kernel, case.new_out())] * (_CALLS_IN_A_GRAPH if DEVICE.type == "cuda" else 1)
    return f"{seconds_a_call(calls, DEVICE, 0.05, in_graph) * 1e6:9,.1f} µs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tiny", action="store_true", help="use sizes that TRITON_INTERPRET=1 can run")
    arguments = parser.parse_args()
    print("Each step ends a group, so its compressors run. Times leave out the cache write, and keys may stay in L2.")
    for name in arguments.layers:
        for batch in TINY_BATCHES if arguments.tiny else BATCHES:
            try:
                result = measure((TINY if arguments.tiny else FLASH) | LAYERS[name], *batch)
            except Exception as error:
                result = "FAILED: " + traceback.format_exception_only(error)[-1].strip()[-300:]
            print("{:11}{:8}{:3} x {:<5} of {:<6}".format(name, *batch), result, flush=True)


if __name__ == "__main__":
    main()
