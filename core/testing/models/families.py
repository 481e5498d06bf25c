"""The defaults of tiny test models, and the tiny configs of the built-in families."""

from collections.abc import Mapping
from typing import Any

from transformers.models.auto import modeling_auto

from core.models import core_model_families

Config = dict[str, Any]

_ENCODER_CLASSES = (
    modeling_auto.MODEL_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)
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


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether a tiny config names a class of transformers' that does not generate."""
    classes = [names.get(config.get("model_type", "")) for names in _ENCODER_CLASSES]
    return any(each in classes for each in config.get("architectures", ()))


_TINY = {name: dict(config) for family in core_model_families() for name, config in family.tiny_configs.items()}
ENCODERS: dict[str, Config] = {name: config for name, config in _TINY.items() if is_encoder(config)}
"""The configs for `write_encoder`, by name."""
FAMILIES: dict[str, Config] = {name: config for name, config in _TINY.items() if name not in ENCODERS}
"""The configs that `write_checkpoint` takes, by name. They use the RoPE keys of transformers 4, as publishers do."""
