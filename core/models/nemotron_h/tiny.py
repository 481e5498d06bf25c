"""The configs of the tiny Nemotron models that `core verify` and the tests compare with transformers."""

from typing import Any

_MAMBA: dict[str, Any] = {
    "model_type": "nemotron_h",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_EXPERTS: dict[str, Any] = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "nemotron-h": _MAMBA
    | {"hybrid_override_pattern": "M*-M", "use_bias": True, "mlp_bias": True, "layer_norm_epsilon": 1e-2},
    "nemotron-3-nano": _MAMBA | _EXPERTS | {"hybrid_override_pattern": "ME*", "n_group": 3, "topk_group": 2},
    "nemotron-3-super": _MAMBA | _EXPERTS | {"layers_block_type": ["mamba", "attention", "moe"], "moe_latent_size": 32},
}
