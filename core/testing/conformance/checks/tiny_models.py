"""Write the tiny random target, and the draft of each kind, on which a speculative worker is verified."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from core.api.models import ModelDescription
from core.errors import RefusedError
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import make_settings

_SHARED = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_LLAMA = _SHARED | {"architectures": ["LlamaForCausalLM"], "num_key_value_heads": 1, "num_hidden_layers": 2}
_EAGLE = _LLAMA | {"num_hidden_layers": 1, "bias": False}
# Every token takes both experts, so that rounding cannot change its route.
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_LATENTS = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_WITH_MTP = _SHARED | _EXPERTS | _LATENTS | {"architectures": ["DeepseekV3ForCausalLM"], "moe_intermediate_size": 32}
_WITH_MTP |= {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 1.0,
}
_DRAFTS: dict[str, dict[str, Any]] = {
    "eagle": _EAGLE,
    "eagle3": _EAGLE | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
}


def write_models(
    folder: Path, kind: str, vocabulary: int, flags: dict[str, Any], registry: Registry, context_length: int = 512
) -> Path | None:
    """Write the target to `folder`, and its draft. Returns the draft's folder, or None if it has none of its own.

    `flags` are the engine flags that turn speculative decoding on.
    """
    drafts = {**_DRAFTS, **registry.tiny_drafts}
    draft = folder / "draft" if kind in drafts else None
    sizes = {"vocab_size": vocabulary, "max_position_embeddings": context_length}
    for place, config in [(folder, _WITH_MTP if kind == "mtp" else _LLAMA), (draft, drafts.get(kind, {}))]:
        if place:
            place.mkdir(exist_ok=True)
            (place / "config.json").write_text(json.dumps({**config, **sizes}))
    paths = {"model_path": str(folder), "speculative_draft_model_path": draft and str(draft)}
    result = run_planner(make_settings(flags | paths, {}), registry, to_serve=False)
    if (plan := result.plan) is None:
        raise RefusedError(to_text(result))
    tensors, drafted = _random_tensors(plan.model), _random_tensors(plan.draft.model) if plan.draft else {}
    save_file(tensors if draft else tensors | drafted, folder / "model.safetensors")
    if draft:
        save_file(drafted, draft / "model.safetensors")
    return draft


def _random_tensors(model: ModelDescription) -> dict[str, torch.Tensor]:
    """Return random weights that both 16-bit dtypes hold exactly, so that every engine runs the same model."""
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()} | {
        f"{part.module(expert)}.weight": (part.rows, matrix.columns)
        for site in model.weighted_sites
        for matrix in site.matrices
        for part in matrix.parts
        for expert in range(matrix.experts or 1)
    }
    generator = torch.Generator().manual_seed(len(shapes))
    return {
        name: (torch.randn(shape, generator=generator) * shape[-1] ** -0.5 * 128).round() / 128 + ("norm" in name)
        for name, shape in shapes.items()
    }
