"""Reads the config and the tensor headers of a LoRA adapter that PEFT has saved, and refuses what core lacks."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from core.api.models import Config
from core.checkpoint.config import read_json
from core.checkpoint.headers import TensorHeader, read_headers
from core.checkpoint.source import file_names, locate
from core.checkpoint.weight_files import ADAPTER_CONFIG
from core.errors import CheckpointError
from core.plan import Source

ADAPTER_FILE = "adapter_model.safetensors"
_MERGE = "merge it into the base with PEFT's merge_and_unload, and serve the result"
_UNSERVED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the base's",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "adapters on experts",
    "lora_bias": "a bias of its own",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
_HARMLESS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base as it is. PiSSA, OLoRA, LoftQ and others subtract from it."""


@dataclass(frozen=True, slots=True)
class StoredAdapter:
    """An adapter as it is stored, whatever its base model."""

    source: Source
    headers: Mapping[str, TensorHeader]
    alpha: float
    alpha_pattern: Mapping[re.Pattern[str], float]
    is_rank_stabilized: bool

    def scale(self, module: str, rank: int) -> float:
        """Return the factor of one module's update. `module` is its name in transformers' model."""
        alpha = next((own for pattern, own in self.alpha_pattern.items() if pattern.match(module)), self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_adapter(path: str, cache_dir: str | None) -> StoredAdapter:
    """Read an adapter's folder or hub id, but no weights. Raises `CheckpointError` if it is not a plain LoRA."""
    source = locate(path, [ADAPTER_CONFIG], None, cache_dir)
    if not (config_path := Path(source.folder, ADAPTER_CONFIG)).exists():
        raise CheckpointError(f"{path} has no {ADAPTER_CONFIG}")
    config = Config(read_json(config_path), f"{ADAPTER_CONFIG}: ")
    if (kind := config.get("peft_type", str, "LORA")) != "LORA":
        raise CheckpointError(f"its peft_type is {kind}, and only LORA is served")
    if features := list(_unserved_features(config)):
        raise CheckpointError(f"it uses {' and '.join(features)}, which core does not serve; {_MERGE}")
    if ADAPTER_FILE not in (names := file_names(source)) and "adapter_model.bin" in names:
        raise CheckpointError(f"it has only pickled weights; PEFT's save_pretrained writes {ADAPTER_FILE}")
    given = config.get("alpha_pattern", dict[str, float], {})
    try:
        patterns = {re.compile(rf"(.*\.)?({key})$"): alpha for key, alpha in given.items()}
    except re.error as error:
        raise config.error("alpha_pattern", f"has a key that is no regular expression: {error}") from error
    alpha, headers = config.require("lora_alpha", float), read_headers(source, (ADAPTER_FILE,))
    return StoredAdapter(source, headers, alpha, patterns, config.get("use_rslora", bool, False))


def _unserved_features(config: Config) -> Iterator[str]:
    """Name the config's features beyond plain LoRA. PEFT calls a new variant's field `use_*` or `*_config`."""
    for key, value in config.values.items():
        if value and key in _UNSERVED:
            yield f"{_UNSERVED[key]} ({key})"
        elif value and key not in _HARMLESS and (key.startswith("use_") or key.endswith("_config")):
            yield key
    if (bias := config.get("bias", str, "none")) != "none":
        yield f"trained biases (bias: {bias})"
    if (start := config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        yield f"changed base weights (init_lora_weights: {start})"
