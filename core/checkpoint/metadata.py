"""Everything that planning learns from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.checkpoint.config import read_json
from core.checkpoint.headers import INDEX, TensorHeader, read_headers, weight_files
from core.checkpoint.source import locate
from core.errors import CheckpointError
from core.plan import Source

_SMALL_FILES = ("config.json", "generation_config.json", "hf_quant_config.json", INDEX)


@dataclass(frozen=True, slots=True)
class Metadata:
    source: Source
    config: Mapping[str, Any]
    exported_quantization: Mapping[str, Any]
    """From `hf_quant_config.json`, which is all that some quantized checkpoints say about it."""
    files: tuple[str, ...]
    headers: Mapping[str, TensorHeader]
    """Empty if there are no weight files, or they were not asked for."""


def read_metadata(model: str, *, revision: str | None, cache_dir: str | None, weights: bool) -> Metadata:
    source = locate(model, _SMALL_FILES, revision, cache_dir)
    folder = Path(source.folder)
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{model} has no config.json")
    exported = folder / "hf_quant_config.json"
    files = weight_files(source) if weights else ()
    return Metadata(
        source=source,
        config=read_json(folder / "config.json"),
        exported_quantization=read_json(exported).get("quantization", {}) if exported.exists() else {},
        files=files,
        headers=read_headers(source, files),
    )
