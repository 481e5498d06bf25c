"""Triton's LoRA kernels against the reference formula."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from core import Engine
from core.api import LoRABatch, LoRANeed, LoRAWeights
from core.backends.triton.lora import core_lora_backends, layer
from core.kernel_checks.gemm.lora import LoRACase
from core.testing.kernels import ARCHITECTURE, HALF, make_kernel
from core.testing.models import greedy, logprob_gaps, random_prompt, write_checkpoint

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


def merged(base, folder, rank):
    """Write a random adapter without needing PEFT, and return a copy of `base` with the adapter in its weights."""
    model, tensors = copy.deepcopy(base), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            a, b = (
                torch.randn(rank, module.in_features) / module.in_features**0.5,
                torch.randn(module.out_features, rank) / 8,
            )
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            module.weight.data += b @ a
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return model


@pytest.mark.gpu
@pytest.mark.usefixtures("quick_probes")
def test_a_mixed_batch_under_graphs_stays_close_to_merged_weights(tmp_path):
    base = write_checkpoint(tmp_path / "base", "qwen3", head_dim=128)
    oracles = {name: merged(base, tmp_path / name, rank) for name, rank in (("a", 16), ("b", 4), ("c", 8))}
    flags = {"max_total_tokens": 4096, "max_running_requests": 8, "chunked_prefill_size": 128, "max_loras_per_batch": 2}
    engine = Engine(tmp_path / "base", lora_paths={name: tmp_path / name for name in oracles}, **flags)
    assert engine.plan.prefill_graphs == bool(engine.plan.graph_batch_sizes) == engine.plan.on_gpu
    prompts, names = [random_prompt(5 + 7 * n) for n in range(16)], [None, *oracles] * 4
    outputs = engine.generate(prompts, [greedy(8 + n) for n in range(16)], lora_path=names)
    for index, (name, oracle) in enumerate(({None: base} | oracles).items()):
        gaps = logprob_gaps(oracle, prompts[index::4], outputs[index::4])
        assert sum(gaps) / len(gaps) < 0.04, name
        if name:
            unadapted = logprob_gaps(base, prompts[index::4], outputs[index::4])
            assert sum(unadapted) / len(unadapted) > 0.2, name


def launch_every_variant(architecture):
    for (part_rows, columns), rank, dtype in [(QWEN3_8B[0], 16, "bfloat16"), (((7, 259), 12288), 72, "float16")]:
        built = kernel(part_rows, columns, rank, 16, dtype, architecture)
        values, ints = torch.empty(0, dtype=getattr(torch, dtype)), torch.empty(0, dtype=torch.int32)
        for tokens in (1, 513):
            built.run(LoRAWeights(values, values, ints), values.view(tokens, 0), LoRABatch(ints, ints), values)
