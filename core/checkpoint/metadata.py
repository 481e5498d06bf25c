"""Reads everything that planning needs from a checkpoint: its configs and tensor headers, but no weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.api.models import Config
from core.checkpoint.config import read_json
from core.checkpoint.headers import TensorHeader, read_headers
from core.checkpoint.source import file_names, locate
from core.checkpoint.weight_files import ADAPTER_CONFIG, ADAPTER_HINT, ignored_file_notes, weight_files
from core.errors import CheckpointError
from core.plan import Source

_EXPORTED = "hf_quant_config.json"
_FLAT_EXPORTS = ("quantize_config.json", "quant_config.json")
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    _EXPORTED,
    *_FLAT_EXPORTS,
    _PREPROCESSOR,
    _PROCESSOR,
    "*.safetensors.index.json",
)


@dataclass(frozen=True, slots=True)
class Metadata:
    """A checkpoint's location, config, quantization config and tensor headers."""

    source: Source
    config: Mapping[str, Any]
    exported_quantization: Mapping[str, Any]
    """The quantization config from a separate file, such as `hf_quant_config.json`.

    Some quantized checkpoints have none in `config.json`.
    """
    files: tuple[str, ...]
    headers: Mapping[str, TensorHeader]
    """Each tensor's dtype and shape, by name. Empty if there are no weight files, or they were not requested."""
    notes: tuple[str, ...] = ()
    """Notes on what the checkpoint holds that will not be loaded."""


def read_metadata(
    model: str, *, revision: str | None, cache_dir: str | None, weights: bool, is_draft: bool = False
) -> Metadata:
    """Read the metadata of a model folder or hub id. Tensor headers are read only if `weights` is set."""
    source = locate(model, _SMALL_FILES, revision, cache_dir)
    folder = Path(source.folder)
    if not (folder / "config.json").exists():
        adapter = f", only a LoRA adapter; {ADAPTER_HINT}" if ADAPTER_CONFIG in file_names(source) else ""
        raise CheckpointError(f"{model} has no config.json{adapter}")
    config = read_json(folder / "config.json")
    files = weight_files(source, Config(config).get("transformers_weights", str), is_draft) if weights else ()
    if not (headers := read_headers(source, files)) and files:
        raise CheckpointError(f"{folder / files[0]} holds no tensors")
    return Metadata(
        source=source,
        config=config,
        exported_quantization=_exported_quantization(folder / _EXPORTED),
        files=files,
        headers=headers,
        notes=tuple(ignored_file_notes(source, files)) if files else (),
    )


def read_preprocessor(source: Source, overrides: Mapping[str, Any]) -> Config:
    """Read the settings of a checkpoint's image processor, which transformers 5 nests in `processor_config.json`."""

    def read(name: str) -> Config:
        path = Path(source.folder, name)
        return Config(read_json(path) if path.exists() else {}, f"{name}: ")

    nested = read(_PROCESSOR).section("image_processor")
    name, saved = (_PROCESSOR, nested) if nested.values else (_PREPROCESSOR, read(_PREPROCESSOR))
    return Config({**saved.values, **overrides}, f"{name} with --mm-process-config: ") if overrides else saved


def _exported_quantization(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        return next((read_json(flat) for name in _FLAT_EXPORTS if (flat := path.with_name(name)).exists()), {})
    exported = Config(read_json(path), f"{path.name}: ")
    if "quant_algo" in exported.values:  # The flat form, as in config.json.
        return exported.values
    fields: dict[str, Any] = exported.require("quantization", dict[str, Any])
    return fields
