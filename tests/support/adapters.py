"""LoRA adapters that the real `peft` writes, each with PEFT's own model as its oracle."""

import copy
import zlib

import peft
import torch

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
KINDS = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "qv": {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "uneven": {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "rank_pattern": {"down_proj": 20},
        "alpha_pattern": {r"layers\.1\.self_attn\.o_proj": 9},
        "exclude_modules": ["model.layers.0.mlp.up_proj"],
    },
}


def write_adapter(folder, base, **config):
    """Save a random adapter for the transformers model `base`, which is not changed. Returns PEFT's model."""
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"init_lora_weights": False} | config))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def write_adapters(folder, base, kinds=KINDS):
    """Save an adapter of each kind. Returns their paths by name, and their oracles, with the base's under None."""
    oracles = {name: write_adapter(folder / name, base, **config) for name, config in kinds.items()}
    return {name: folder / name for name in kinds}, {None: base} | oracles
