"""Everything that planning learns from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.checkpoint.config import Config, read_json
from core.checkpoint.headers import INDEX, TensorHeader, draft_files, read_headers, weight_files
from core.checkpoint.source import locate
from core.errors import CheckpointError
from core.plan import Source

_EXPORTED = "hf_quant_config.json"
_FLAT_EXPORTS = ("quantize_config.json", "quant_config.json")
_SMALL_FILES = ("config.json", "generation_config.json", _EXPORTED, *_FLAT_EXPORTS, INDEX)


@dataclass(frozen=True, slots=True)
class Metadata:
    source: Source
    config: Mapping[str, Any]
    exported_quantization: Mapping[str, Any]
    """From a file beside the config, which is all that some quantized checkpoints say about it."""
    files: tuple[str, ...]
    headers: Mapping[str, TensorHeader]
    """Empty if there are no weight files, or they were not asked for."""


def read_metadata(
    model: str, *, revision: str | None, cache_dir: str | None, weights: bool, is_draft: bool = False
) -> Metadata:
    source = locate(model, _SMALL_FILES, revision, cache_dir)
    folder = Path(source.folder)
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{model} has no config.json")
    files = (draft_files if is_draft else weight_files)(source) if weights else ()
    return Metadata(
        source=source,
        config=read_json(folder / "config.json"),
        exported_quantization=_exported_quantization(folder / _EXPORTED),
        files=files,
        headers=read_headers(source, files),
    )


def _exported_quantization(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        return next((read_json(flat) for name in _FLAT_EXPORTS if (flat := path.with_name(name)).exists()), {})
    exported = Config(read_json(path), f"{path.name}: ")
    if "quant_algo" in exported.values:  # The flat form, as in config.json.
        return exported.values
    fields: dict[str, Any] = exported.require("quantization", dict[str, Any])
    return fields
