"""Finds and checks a tokenizer's files without importing transformers. Planning and serving both start here."""

import json
from base64 import b64decode
from pathlib import Path
from typing import Any

import msgspec

from core.api.models import Config
from core.checkpoint.config import read_json, read_utf8
from core.checkpoint.source import locate
from core.errors import CheckpointError
from core.plan import Source

FAST, SENTENCEPIECE, BPE, TIKTOKEN = _VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tiktoken.model",
)
"""The files that can hold a vocabulary, in order of preference."""
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "config.json",
)
"""Glob patterns for every file that a tokenizer is loaded from."""
_STANDARD_CLASSES = ("LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer")
"""Classes that transformers has itself, and uses even if the checkpoint brings code of the same name."""
_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder", "truncation", "padding")
_HINT = "name one with --tokenizer-path, or serve token ids with --skip-tokenizer-init"


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    vocab: msgspec.Raw


class _FastFile(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken]


def locate_tokenizer(model: Source, path: str | None) -> Source:
    """Return where the tokenizer is, which is `--tokenizer-path` or else with the model, and download its files."""
    name, revision = (path, None) if path else (model.repo or model.folder, model.revision)
    return locate(name, TOKENIZER_FILES, revision, model.cache_dir)


def has_vocabulary(folder: Path) -> bool:
    """Whether a folder has a tokenizer's vocabulary, and not just its config."""
    return any((folder / name).exists() for name in _VOCABULARIES)


def check_tokenizer(folder: Path) -> str:
    """Return the name of the file that holds the vocabulary. Raises `CheckpointError` if it could not be loaded.

    Building a large vocabulary takes seconds, so the entries of a `tokenizer.json` are parsed but not cross-checked.
    """
    # Without a vocabulary file, transformers silently creates an empty tokenizer.
    if not (vocabulary := next((name for name in _VOCABULARIES if (folder / name).exists()), None)):
        raise CheckpointError(f"{folder} has no tokenizer; {_HINT}")
    try:
        _check_files(folder, vocabulary)
    except CheckpointError as error:
        raise unloadable(folder, error) from error
    return vocabulary


def unloadable(folder: Path, cause: Exception) -> CheckpointError:
    """Return the error that reports why the tokenizer in a folder cannot be loaded."""
    return CheckpointError(f"the tokenizer in {folder} cannot be loaded: {' '.join(str(cause).split())}")


def read_config(folder: Path, name: str = "tokenizer_config.json") -> Config:
    """Read one of a tokenizer's optional JSON files. A missing file gives an empty config."""
    return Config(read_json(folder / name) if (folder / name).exists() else {}, f"{name}: ")


def read_added_tokens(config: Config) -> dict[int, tuple[str, bool]]:
    """Return the text of each added token in `tokenizer_config.json`, and whether it is special, by token id."""
    tokens = config.get("added_tokens_decoder", dict[int, _AddedToken], {})
    return {token: (each.content, each.special) for token, each in tokens.items()}


def read_processor_template(folder: Path) -> str | None:
    """Return the chat template in `chat_template.json`, where transformers' processors keep it."""
    template: str | None = read_config(folder, "chat_template.json").get("chat_template", str)
    return template


def read_ranks(path: Path) -> dict[bytes, int]:
    """Read a tiktoken vocabulary, in which each line has a token's bytes in base64, and its rank."""
    try:
        lines = (line.split() for line in read_utf8(path).splitlines() if line.strip())
        ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise CheckpointError(f"{path.name} is not a tiktoken vocabulary: {error}") from error
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise CheckpointError(f"{path.name} is incomplete: it lacks some ranks or single bytes")
    return ranks


def _check_files(folder: Path, vocabulary: str) -> None:
    config = read_config(folder)
    read_added_tokens(config)
    for name in ("config.json", "special_tokens_map.json", "added_tokens.json"):
        read_config(folder, name)
    if (template := folder / "chat_template.jinja").exists():
        read_utf8(template)
    elif not config.values.get("chat_template"):
        read_processor_template(folder)

    code = json.dumps(config.values.get("auto_map"))
    is_standard = config.get("tokenizer_class", str, "").removesuffix("Fast") in _STANDARD_CLASSES
    if vocabulary == FAST:
        _check_fast(folder / FAST)
    elif vocabulary == TIKTOKEN and "tokenization_kimi." in code:
        read_ranks(folder / TIKTOKEN)
    # A tiktoken vocabulary does not say how to split text into words: only the code beside it does.
    elif vocabulary == TIKTOKEN or (_names_own_code(config) and not is_standard):
        raise CheckpointError(f"its {vocabulary} needs the checkpoint's own code, which is never run; {_HINT}")
    elif vocabulary == SENTENCEPIECE:
        _check_sentencepiece(folder / SENTENCEPIECE)
    else:
        read_json(folder / BPE)
        read_utf8(folder / "merges.txt")


def _names_own_code(config: Config) -> bool:
    auto_map = config.get("auto_map", dict[str, Any] | list[Any], {})
    return isinstance(auto_map, list) or "AutoTokenizer" in auto_map


def _check_fast(path: Path) -> None:
    from tokenizers import Tokenizer

    content = read_utf8(path)
    try:
        msgspec.json.decode(content, type=_FastFile)
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        pipeline = {key: fields[key] for key in _PIPELINE if key in fields}
        Tokenizer.from_buffer(msgspec.json.encode(pipeline | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
    except (msgspec.DecodeError, ValueError) as error:
        hint = "; it is a Git LFS pointer (run `git lfs pull`)" if content.startswith(b"version https:") else ""
        raise CheckpointError(f"{path.name} is not a valid tokenizer: {error}{hint}") from error


def _check_sentencepiece(path: Path) -> None:
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{path.name} is not a SentencePiece model: {error}") from error
