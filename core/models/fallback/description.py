"""Declares the fallback family. Importing this loads neither torch nor transformers; describing a model loads both."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from core.api.models import Config, ModelDescription, ModelFamily


def has_architecture(name: str) -> bool:
    """Whether the installed transformers has a model class of this name, going by the text of its auto mappings."""
    spec = find_spec("transformers")
    if not (spec and spec.origin):
        return False
    return any(f'"{name}"' in path.read_text() for path in Path(spec.origin).parent.glob("models/auto/*auto*.py"))


def describe(config: Config, on_disk: Collection[str]) -> ModelDescription:
    model: ModelDescription = resolve_name("core.models.fallback.sites:describe")(config, on_disk)
    return model


FAMILY = ModelFamily(name="transformers", architectures=(), describe=describe, fallback=has_architecture)
