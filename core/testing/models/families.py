"""The defaults of tiny test models, and the tiny configs of the built-in families."""

from typing import Any

from core.models import core_model_families

Config = dict[str, Any]

VOCAB = 260
EOS = 256
COMMON: Config = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": EOS,
}
FAMILIES: dict[str, Config] = {
    name: dict(config) for family in core_model_families() for name, config in family.tiny_configs.items()
}
"""The configs that `write_checkpoint` takes, by name. They use the RoPE keys of transformers 4, as publishers do."""
