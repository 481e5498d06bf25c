"""Triton's LoRA kernels against the reference formula."""

import pytest
import torch

from core.api import LoRABatch, LoRANeed, LoRAWeights
from core.backends.triton.lora import core_lora_backends, layer
from core.kernel_checks.lora import LoRACase
from core.testing.kernels import ARCHITECTURE, HALF, make_kernel

(BACKEND,) = core_lora_backends()
QWEN3_8B = [((4096, 1024, 1024), 4096), ((4096,), 4096), ((12288, 12288), 4096), ((4096,), 12288)]


def kernel(part_rows, columns, rank=16, slots=3, dtype=HALF, device=ARCHITECTURE):
    sizes = {"rows": sum(part_rows), "columns": columns, "parts": len(part_rows), "rank": rank, "slots": slots}
    return make_kernel(BACKEND, LoRANeed(device=device, dtype=dtype, part_rows=part_rows, **sizes))


@pytest.mark.parametrize(("part_rows", "columns", "rank"), [((272, 32, 32), 1100, 16), ((7, 259), 40, 40)])
def test_uneven_parts_splits_and_ranks(part_rows, columns, rank):
    case = LoRACase(kernel(part_rows, columns, rank))
    case.check(0)
    case.check(21)
    case.check(19, "most tiles", replay=True)


def test_the_tiles_of_large_steps(monkeypatch):
    monkeypatch.setattr(layer, "_FEW_TOKENS", 8)
    LoRACase(kernel((48, 16), 1024, dtype="float32")).check(70, "most tiles")


@pytest.mark.gpu
@pytest.mark.parametrize(("part_rows", "columns", "rank"), [(*QWEN3_8B[0], 16), (*QWEN3_8B[3], 64), ((7, 259), 40, 5)])
def test_real_sizes(part_rows, columns, rank):
    case = LoRACase(kernel(part_rows, columns, rank, slots=16))
    for tokens in (1, 64, 512, 4099):
        case.check(tokens)
        case.check(tokens, "most tiles", replay=True)


def launch_every_variant(architecture):
    for (part_rows, columns), rank, dtype in [(QWEN3_8B[0], 16, "bfloat16"), (((7, 259), 12288), 72, "float16")]:
        built = kernel(part_rows, columns, rank, 16, dtype, architecture)
        values, ints = torch.empty(0, dtype=getattr(torch, dtype)), torch.empty(0, dtype=torch.int32)
        for tokens in (1, 513):
            built.run(LoRAWeights(values, values, ints), values.view(tokens, 0), LoRABatch(ints, ints), values)
