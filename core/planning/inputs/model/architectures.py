"""Finds the architecture of a config whose `architectures` is missing, or names a class that wrapped the model."""

from collections.abc import Iterable, Mapping
from typing import Any

from core.api.models import Config

_FSDP = "FSDP"
"""What PyTorch's `fully_shard` puts before the name of a model's class."""


def recover_architecture(values: Mapping[str, Any], served: Iterable[str]) -> str | None:
    """Return the architecture in `served` that a config means but does not name, or None if there is none.

    `save_pretrained` writes the name of the model's class, which in training is often a subclass. transformers loads
    such a checkpoint by its `model_type`. A checkpoint that brings its own model code may differ, and is not recovered.
    """
    config, by_lower_case = Config(values), {name.lower(): name for name in served}
    named = "" if values.get("architectures") is None else config.architecture
    if named in by_lower_case.values():
        return None
    if named.removeprefix(_FSDP) in by_lower_case.values():
        return named.removeprefix(_FSDP)
    if not isinstance(model_type := values.get("model_type"), str) or values.get("auto_map"):
        return None
    stem = model_type.removesuffix("_text").replace("_", "").lower()
    implied = stem + ("forconditionalgeneration" if "text_config" in values else "forcausallm")
    return by_lower_case.get(implied) if not named or named.lower().endswith(implied) else None
