"""Finds and checks a tokenizer's files without importing transformers. Planning and serving both start here."""

import json
from base64 import b64decode
from pathlib import Path
from typing import Any, Literal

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
TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template.*",
    f"{TEMPLATES}/*",
    "config.json",
)
"""Glob patterns for every file that a tokenizer is loaded from."""
_STANDARD_CLASSES = ("LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer")
"""Classes that transformers has itself, and uses even if the checkpoint brings code of the same name."""
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_HINT = "name one with --tokenizer-path, or serve token ids with --skip-tokenizer-init"


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class _TaggedToken(msgspec.Struct):
    """A token as `tokenizer_config.json` must spell it if it is more than a string."""

    content: str
    tag: Literal["AddedToken"] = msgspec.field(name="__type")


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _FastFile(msgspec.Struct):
    """The part of `tokenizer.json` that transformers requires, and the tokenizers library does not."""

    added_tokens: list[_AddedToken]


def _token_fields(token: Any) -> dict[str, Any]:
    roles = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    lists = dict.fromkeys(["additional_special_tokens", "extra_special_tokens"], list[token] | dict[str, token])
    return {f"{role}_token": token for role in roles} | lists


_FIELDS: dict[str, dict[str, Any]] = {
    "config.json": {},
    "special_tokens_map.json": _token_fields(str | _AddedToken),
    "tokenizer_config.json": {
        **_token_fields(str | _TaggedToken),
        "add_bos_token": bool,
        "chat_template": str | list[_NamedTemplate] | dict[str, str],
    },
}
"""The type of each field on which loading would otherwise fail, by file."""


def locate_tokenizer(model: Source, path: str | None) -> Source:
    """Return where the tokenizer is, which is `--tokenizer-path` or else with the model, and download its files."""
    name, revision = (path, None) if path else (model.repo or model.folder, model.revision)
    return locate(name, TOKENIZER_FILES, revision, model.cache_dir)


def has_vocabulary(folder: Path) -> bool:
    """Whether a folder has a tokenizer's vocabulary, and not just its config."""
    return any((folder / name).exists() for name in _VOCABULARIES)


def check_tokenizer(folder: Path, *, build: bool = True) -> str:
    """Return the name of the file that holds the vocabulary. Raises `CheckpointError` if it could not be loaded.

    Building a large `tokenizer.json` takes about half a second. Without `build`, that file is only parsed.
    """
    # Without a vocabulary file, transformers silently creates an empty tokenizer.
    if not (vocabulary := next((name for name in _VOCABULARIES if (folder / name).exists()), None)):
        raise CheckpointError(f"{folder} has no tokenizer; {_HINT}")
    try:
        _check_configs(folder)
        _check_vocabulary(folder, vocabulary, build)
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


def template_files(folder: Path) -> list[Path]:
    """Return the Jinja files in which transformers looks for a tokenizer's chat templates."""
    return [*folder.glob("chat_template.jinja"), *sorted(folder.glob(f"{TEMPLATES}/*.jinja"))]


def _check_configs(folder: Path) -> None:
    for name, fields in _FIELDS.items():
        file = read_config(folder, name)
        for key, kind in fields.items():
            file.get(key, kind)
    read_added_tokens(config := read_config(folder))
    added = read_config(folder, "added_tokens.json")
    for token, number in added.values.items():
        if not isinstance(number, int):
            raise added.error(token, f"is {json.dumps(number)}, and not a token id")
    templates = [read_utf8(path) for path in template_files(folder)]
    if not (any(templates) or config.values.get("chat_template")):
        read_processor_template(folder)


def _check_vocabulary(folder: Path, vocabulary: str, build: bool) -> None:
    config = read_config(folder)
    code, name = json.dumps(config.values.get("auto_map")), config.get("tokenizer_class", str, "").removesuffix("Fast")
    if vocabulary == FAST:
        _check_fast(folder / FAST, build)
    elif vocabulary == TIKTOKEN and "tokenization_kimi." in code:
        read_ranks(folder / TIKTOKEN)
    # A tiktoken vocabulary does not say how to split text into words: only the code beside it does.
    elif vocabulary == TIKTOKEN or (_names_own_code(config) and name not in _STANDARD_CLASSES):
        raise CheckpointError(f"its {vocabulary} needs the checkpoint's own code, which is never run; {_HINT}")
    elif vocabulary == SENTENCEPIECE:
        _check_sentencepiece(folder / SENTENCEPIECE)
    elif name in _GENERIC_CLASSES:
        raise config.error("tokenizer_class", f"does not say how to split text for {BPE}, as GPT2Tokenizer would")
    else:
        _check_bpe(folder)


def _names_own_code(config: Config) -> bool:
    auto_map = config.get("auto_map", dict[str, Any] | list[Any], {})
    return isinstance(auto_map, list) or "AutoTokenizer" in auto_map


def _check_fast(path: Path, build: bool) -> None:
    from tokenizers import Tokenizer

    content = read_utf8(path)
    try:
        msgspec.json.decode(content, type=_FastFile)
        if build:
            Tokenizer.from_buffer(content)
    except (msgspec.DecodeError, ValueError) as error:
        hint = "; it is a Git LFS pointer (run `git lfs pull`)" if content.startswith(b"version https:") else ""
        raise CheckpointError(f"{path.name} is not a valid tokenizer: {error}{hint}") from error


def _check_bpe(folder: Path) -> None:
    from tokenizers import models

    vocabulary, lines = read_json(folder / BPE), read_utf8(folder / "merges.txt").decode().splitlines()
    merges = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    try:
        models.BPE(vocabulary, [(left, right) for left, right in merges])
    except Exception as error:  # The library raises plain exceptions.
        raise CheckpointError(f"{BPE} and merges.txt are not a valid tokenizer: {error}") from error


def _check_sentencepiece(path: Path) -> None:
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{path.name} is not a SentencePiece model: {error}") from error
