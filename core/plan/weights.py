"""Where the weights of the target and of the draft come from, and their formats in memory."""

from msgspec import Struct

from core.api import (
    TensorSpec,
)
from core.plan.description import ModelDescription


class Source(Struct, frozen=True):
    """Where a model's files are, or will be once they are downloaded."""

    folder: str
    repo: str | None = None
    revision: str | None = None
    cache_dir: str | None = None


class FormatPlan(Struct, frozen=True):
    name: str
    tensors: tuple[TensorSpec, ...]
    dequantize: str
    quantize: str | None


class WeightsPlan(Struct, frozen=True, kw_only=True):
    source: Source
    files: tuple[str, ...]
    dummy: bool
    formats: dict[str, FormatPlan]
    site_formats: dict[str, str]
    """Each site's format in memory."""
    quantize_at_load: bool
    """The files are unquantized, whatever those formats are."""
    size: int
    """In memory, in bytes."""


class DraftPlan(Struct, frozen=True):
    model: ModelDescription
    weights: WeightsPlan
