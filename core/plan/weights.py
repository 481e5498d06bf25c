"""Where the weights of the target and of the draft come from, and their formats in memory."""

from msgspec import Struct

from core.api import (
    TensorSpec,
)
from core.api.models import ModelDescription


class Source(Struct, frozen=True):
    """Where a model's files are, or will be once they are downloaded."""

    folder: str
    repo: str | None = None
    revision: str | None = None
    cache_dir: str | None = None


class FormatPlan(Struct, frozen=True):
    """A weight format: its tensors, and the `module:attribute` of its functions that dequantize and quantize."""

    name: str
    tensors: tuple[TensorSpec, ...]
    dequantize: str
    quantize: str | None


class WeightsPlan(Struct, frozen=True, kw_only=True):
    """How one model's weights are loaded: from which files, and into which formats."""

    source: Source
    files: tuple[str, ...]
    dummy: bool
    formats: dict[str, FormatPlan]
    site_formats: dict[str, str]
    """Each site's format in memory."""
    quantize_at_load: bool
    """Whether the files are unquantized, and are converted to `site_formats` while they load."""
    size: int
    """The bytes that the weights take in memory."""
    names_on_disk: dict[str, str] = {}
    """The name in the files of each tensor that the model's description calls something else."""


class DraftPlan(Struct, frozen=True):
    """The draft model of speculative decoding, and its weights."""

    model: ModelDescription
    weights: WeightsPlan
