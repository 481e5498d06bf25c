"""The model families. Each package has a torch-free description for the planner, and torch modules for the engine."""

from collections.abc import Callable, Container

from core.api.models import Config, ModelDescription
from core.errors import CheckpointError
from core.models.deepseek import description as deepseek
from core.models.deepseek import mtp_description
from core.models.gemma import description as gemma
from core.models.llama import description as llama

_FAMILIES: dict[str, Callable[[Config, Container[str]], ModelDescription]] = {
    architecture: family.describe for family in (llama, deepseek, gemma) for architecture in family.ARCHITECTURES
}


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe a checkpoint's model. `on_disk` has its tensor names, which override the config where they disagree."""
    architecture = config.architecture
    if architecture not in _FAMILIES:
        supported = ", ".join(sorted(_FAMILIES))
        raise CheckpointError(f"the architecture {architecture} is not supported; these are: {supported}")
    return _FAMILIES[architecture](config, on_disk)


def describe_own_draft(config: Config) -> ModelDescription | None:
    """Describe the draft model (an MTP layer) that the target's own checkpoint holds, or return None."""
    has_one = config.architecture in deepseek.ARCHITECTURES and config.get("num_nextn_predict_layers", int, 0) > 0
    return mtp_description.describe(config) if has_one else None
