"""Compile every Triton kernel for an architecture, without a GPU, and print the most shared memory that any takes."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from core.api import QKTransform
from core.backends.storage.paged import PagedCache
from core.backends.triton.attention import make_kernel
from core.ops import load_ops
from core.ops.sampling_tables import SamplingTables
from core.testing import AttentionCase
from tests.support.kernels import DEVICE, attention_need, context

architecture = sys.argv[1]
shared_bytes = []


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", int(architecture.removeprefix("sm")), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid):
    return lambda *args, **kwargs: shared_bytes.append(kernel.warmup(*args, grid=grid, **kwargs).metadata.shared)


triton.runtime.driver.set_active(Driver())
JITFunction.__getitem__ = compile_only

for dtype, head_dim, group_size, window in [("bfloat16", 128, 4, 0), ("bfloat16", 256, 64, 9), ("float32", 256, 8, 9)]:
    for phase in ("prefill", "decode"):
        need = attention_need(phase, dtype, 1, group_size, head_dim, window=window, device=architecture)
        case = AttentionCase(need, context(dtype, fused_ops=True), PagedCache, [(1, 5)])
        make_kernel(need, context(dtype)).run(case.queries, case.cache, case.batch, case.queries.clone())

ops, rows = load_ops(fused=True), case.batch.rows
x = torch.zeros(1, 4096, dtype=torch.bfloat16, device=DEVICE)
ops.silu_and_mul(ops.add_rms_norm(x, x, x[0], 1e-6))
ops.sample(x.repeat(1, 3), rows, rows, SamplingTables.allocate(1, 3 * 4096, DEVICE))
case.cache.write(x[:, :2560].float(), rows, rows, QKTransform(x.float(), (x.float(), x.float()), 1e-6))
print(max(shared_bytes))
