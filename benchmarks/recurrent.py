"""Time each Triton kernel of a recurrent layer on this GPU, beside the time that its memory traffic alone takes."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from triton.testing import do_bench_cudagraph

from core.api import SNAPSHOT_INTERVAL, RecurrentBatch, RecurrentKernel, RecurrentNeed, RecurrentState, torch_dtype
from core.api.kernels.launch import Launch
from core.backends.triton.recurrent.decode import Decode
from core.backends.triton.recurrent.factory import make_kernel
from core.kernel_checks.recurrent.layer import RandomLayer, StateSequence
from core.testing.kernels import DEVICE, HALF, context, recurrent_need

# One layer of Qwen3.5-9B, and one of Nemotron 3 Nano.
SIZES = {
    "gated_delta": {"key_heads": 16, "group_size": 2, "key_dim": 128, "value_dim": 128},
    "mamba2": {"key_heads": 8, "group_size": 8, "key_dim": 128, "value_dim": 64},
}
# Each batch is (sequences, tokens per sequence, layers). Several layers' states do not fit in L2, as in a real step.
BATCHES = {
    "decode": [(1, 1, 48), (8, 1, 12), (64, 1, 2), (256, 1, 1)],
    "verify": [(1, 4, 48), (64, 4, 2)],
    "prefill": [(1, 8192, 1), (8, 1024, 1), (1, 1024, 4), (32, 128, 1)],
}


def traffic(need: RecurrentNeed, sequences: int, tokens: int) -> dict[str, int]:
    """Return the bytes that each kernel must read and write in one layer, with 16-bit activations."""
    state = 4 * sequences * need.heads * need.value_dim * need.key_dim
    channels, values = 2 * tokens * need.channels, 2 * tokens * need.heads * need.value_dim
    matrices = 2 * tokens * need.heads * SNAPSHOT_INTERVAL * (2 if need.variant == "gated_delta" else 1)
    return {
        "step": (1 if need.phase == "verify" else 2) * state + channels + values,
        "commit": 2 * state + channels,
        "convolve_chunks": 2 * channels,
        "solve_chunks": channels - values + matrices,
        "scan": 2 * state + channels + matrices + values,
        "normalize": 3 * values,
    }


def record_step(kernel: RecurrentKernel, sequences: int, count: int, layers: int) -> list[tuple[str, Callable]]:
    """Return the name and the call of each launch in a step of these layers, in order."""
    need, tokens = kernel.need, sequences * count
    layer = RandomLayer(need, kernel.context, [StateSequence(tokens, 0, 0, 0)], 1, 0, False)
    ints = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    batch = RecurrentBatch(ints(range(1, sequences + 1)), ints([64] * sequences), ints(range(0, tokens + 1, count)))
    zeros, tensors = partial(torch.zeros, device=DEVICE), need.state_tensors.values()
    states = [
        RecurrentState(*(zeros(sequences + 1, *shape, dtype=torch_dtype(dtype)) for shape, dtype in tensors))
        for _ in range(layers)
    ]
    weights, launches, launch = kernel.prepare(layer.weights), [], Launch.__call__

    def record(self: Launch, *arguments: object) -> None:
        launches.append((self._kernel.__name__, partial(launch, self, *arguments)))

    with patch.object(Launch, "__call__", record):
        for state in states:
            kernel.run(weights, layer.inputs, state, batch, layer.inputs.z.new_empty(layer.inputs.z.shape))
        if need.phase == "verify":
            kernel.commit([(weights, state) for state in states], batch, ints([count - 1] * sequences))
    return launches


def microseconds(calls: list[Callable]) -> float:
    torch.cuda.synchronize()  # The timing runs on another stream.
    return 1e3 * do_bench_cudagraph(lambda: [each() for each in calls], rep=2, return_mode="median")


def report(label: str, kernel: RecurrentKernel, batches: list[tuple[int, int, int]], terabytes: float) -> None:
    for sequences, count, layers in batches:
        launches, by_name = record_step(kernel, sequences, count, layers), defaultdict(list)
        for name, call in launches:
            by_name[name].append(call)
        floors = {
            name: size / terabytes / 1e6 for name, size in traffic(kernel.need, sequences, sequences * count).items()
        }
        total = microseconds([call for _, call in launches]) / layers
        cells = (f"{name} {microseconds(calls) / layers:.1f} ({floors[name]:.1f})" for name, calls in by_name.items())
        print(f"{label:24}{sequences:4} x {count:<5}{total:7.1f}  ", ", ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--bandwidth", type=float, default=4.3, help="of memory, in TB/s; the default is an H200's")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, microseconds a layer: all kernels, then each alone (its floor)")
    for variant in arguments.variants:
        for phase, batches in BATCHES.items():
            need = recurrent_need(variant, phase, HALF, draft_tokens=4, **SIZES[variant])
            report(f"{variant} {phase}", make_kernel(need, context(HALF)), batches, arguments.bandwidth)
            if (variant, phase) == ("gated_delta", "decode"):
                report("  with tile=32*128", Decode(need, context(HALF), tile=32 * 128), batches, arguments.bandwidth)


if __name__ == "__main__":
    main()
