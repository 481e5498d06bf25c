"""Chooses the files of a checkpoint that hold its weights, in the order in which transformers looks for them."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from core.checkpoint.config import read_json
from core.checkpoint.pickled import PICKLED
from core.checkpoint.source import file_names
from core.errors import CheckpointError
from core.plan import Source

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_HINT = "serve its base model, and give the adapter's folder as --lora-paths"
_SINGLE = "model.safetensors"
_OTHER_KINDS = {
    "pytorch_model*.bin": "pickled",
    "consolidated*.pth": "pickled",
    "*.gguf": "GGUF",
    "tf_model*.h5": "TensorFlow",
    "flax_model*.msgpack": "Flax",
}


def weight_files(source: Source, named: str | None = None, is_draft: bool = False) -> tuple[str, ...]:
    """Return the names of a model's weight files, or none if a local folder has no weights.

    `named` is the config's `transformers_weights`, a file or an index that replaces the usual ones. A draft model may
    have only `pytorch_model.bin`, as many do. Raises `CheckpointError` if the only weights are of another kind.
    """
    names = file_names(source)
    if files := _safetensors_files(source, names, named):
        return files
    if is_draft and PICKLED in names:
        return (PICKLED,)
    for pattern, kind in _OTHER_KINDS.items():
        if found := sorted(name for name in names if fnmatchcase(name, pattern)):
            hint = "core loads safetensors, which transformers' save_pretrained writes"
            raise CheckpointError(f"{source.repo or source.folder} has only {kind} weights ({found[0]}); {hint}")
    if source.repo and is_draft:
        raise CheckpointError(f"{source.repo} has neither {_SINGLE} nor {PICKLED}")
    return (_SINGLE,) if source.repo else ()


def ignored_file_notes(source: Source, files: tuple[str, ...]) -> Iterator[str]:
    """Yield a note for each file beside the weights in `files` that a user might expect to be loaded, but is not."""
    names = file_names(source)
    if ADAPTER_CONFIG in names:
        yield f"the LoRA adapter in the model's folder ({ADAPTER_CONFIG}) is NOT applied without --lora-paths"
    if INDEX in names and files == (_SINGLE,) and any(fnmatchcase(name, "model-*.safetensors") for name in names):
        yield f"{_SINGLE} is loaded, as in transformers, and the shards beside it are not"


def _safetensors_files(source: Source, names: frozenset[str], named: str | None) -> tuple[str, ...]:
    if named and named in names:
        return _listed_in(source, named) if named.endswith(".index.json") else (named,)
    try:
        shards = _listed_in(source, INDEX) if INDEX in names else ()
    except CheckpointError:
        if _SINGLE not in names:
            raise
        shards = ()
    # An earlier save may have left its index behind, so the single file wins unless it is one of the shards.
    if _SINGLE in names and not (_SINGLE in shards and names.issuperset(shards)):
        return (_SINGLE,)
    if INDEX in names:
        # A download of only the JSON files has the index, but none of the weight files that it lists.
        return shards if source.repo or any(Path(source.folder, shard).exists() for shard in shards) else ()
    loose = (name for name in names if name.endswith(".safetensors") and "/" not in name)
    return tuple(sorted(name for name in loose if not name.startswith(("adapter_model.", "._"))))


def _listed_in(source: Source, index: str) -> tuple[str, ...]:
    path = Path(source.folder, index)
    try:
        weight_map = msgspec.convert(read_json(path).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} has no valid weight_map: {error}") from error
    return tuple(sorted(set(weight_map.values())))
