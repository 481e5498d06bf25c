"""Loads a tokenizer with transformers, from files as people save them, and never runs a checkpoint's own code."""

import json
import logging
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core.checkpoint.config import read_utf8
from core.checkpoint.tokenizer_files import (
    FAST,
    TEMPLATES,
    TIKTOKEN,
    check_tokenizer,
    read_config,
    read_processor_template,
    template_files,
    unloadable,
)
from core.errors import CheckpointError
from core.utils.disk import full_disk_message

logger = logging.getLogger(__name__)

_TEXT_FILES = (
    FAST,
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
_NEEDED = ("model_type", "model_name", "tokenizer_class", "transformers_version")
"""The keys of a model's config by which transformers chooses its tokenizer."""
_UNUSED: dict[str, Any] = {"padding_side": "right", "truncation_side": "right"}
"""Replaces settings that transformers validates, though core neither pads nor truncates."""
_CLASSES_WITH_ADD_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
"""The tokenizer classes that obey `add_bos_token` in transformers 4, for which their checkpoints were written."""


def import_transformers_without_torch() -> None:
    """Import transformers as if torch were not installed, unless either has been imported.

    Its tokenizers do not need torch, but import it if they can, which takes seconds and hundreds of megabytes.
    transformers remembers the answer, so this process cannot use its models afterwards.
    """
    if sys.modules.keys() & {"torch", "transformers"}:
        return
    advice = logging.getLogger("transformers")  # It would say that torch is missing.
    sys.modules["torch"], advice.disabled = None, True  # type: ignore[assignment]
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
        advice.disabled = False


def load_pretrained(folder: Path) -> Any:
    """Return the transformers tokenizer for a folder. Raises `CheckpointError` if it cannot be loaded."""
    vocabulary = check_tokenizer(folder, build=False)
    try:
        replacements = _replacements(folder, vocabulary)
        try:
            pretrained = _load_with_replacements(folder, replacements, vocabulary)
        except Exception:
            # transformers validates all of `config.json`, more strictly than core, though it needs only a few keys.
            config = {key: each for key, each in read_config(folder, "config.json").values.items() if key in _NEEDED}
            replacements["config.json"] = json.dumps(config).encode()
            pretrained = _load_with_replacements(folder, replacements, vocabulary)
        pretrained.chat_template = pretrained.chat_template or read_processor_template(folder)
        _apply_add_bos_token(pretrained, folder)
    except Exception as error:
        if message := full_disk_message(error):
            raise CheckpointError(f"while loading the tokenizer, {message}") from error
        check_tokenizer(folder)  # If it finds the cause, it words it as `core plan` does.
        raise unloadable(folder, error) from error
    return pretrained


def _replacements(folder: Path, vocabulary: str) -> dict[str, bytes]:
    """Return new content for each file that transformers could not read, such as one with a byte-order mark."""
    paths = [*(path for name in _TEXT_FILES if (path := folder / name).exists()), *template_files(folder)]
    contents = {
        str(path.relative_to(folder)): content for path in paths if (content := read_utf8(path)) != path.read_bytes()
    }
    if vocabulary == TIKTOKEN:
        from core.text.kimi import convert_tiktoken

        contents[FAST] = convert_tiktoken(folder).to_str().encode()
    return contents


def _load_with_replacements(folder: Path, replacements: dict[str, bytes], vocabulary: str) -> Any:
    if not replacements:
        return _load(folder, vocabulary)
    with TemporaryDirectory() as temporary:
        (Path(temporary) / TEMPLATES).mkdir()
        for path in [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]:
            if (name := str(path.relative_to(folder))) not in (TEMPLATES, *replacements):
                Path(temporary, name).symlink_to(path.absolute())
        for name, content in replacements.items():
            Path(temporary, name).write_bytes(content)
        return _load(Path(temporary), vocabulary)


def _load(folder: Path, vocabulary: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if vocabulary != TIKTOKEN:
        try:
            pretrained = AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False, **_UNUSED)
            if hasattr(pretrained, "backend_tokenizer") or vocabulary != FAST:
                return pretrained
        except (ValueError, ImportError) as error:
            if not (isinstance(error, ImportError) or "trust_remote_code" in str(error)) or vocabulary != FAST:
                raise
        logger.warning("The tokenizer's own code is not run; its tokenizer.json is used as it is")
    return PreTrainedTokenizerFast.from_pretrained(str(folder), **_UNUSED)


def _apply_add_bos_token(pretrained: Any, folder: Path) -> None:
    """Obey `add_bos_token` in `tokenizer_config.json`, which transformers 5 drops if there is a `tokenizer.json`."""
    config, backend = read_config(folder), pretrained.backend_tokenizer
    adds_bos = backend.encode("a").ids[:1] == [pretrained.bos_token_id]
    if pretrained.bos_token is None or config.get("add_bos_token", bool, adds_bos) == adds_bos:
        return
    if config.get("tokenizer_class", str, "").removesuffix("Fast") in _CLASSES_WITH_ADD_BOS:
        pretrained.add_bos_token = not adds_bos
    else:
        logger.warning(
            "add_bos_token in tokenizer_config.json is ignored, as transformers does for this tokenizer class"
        )
