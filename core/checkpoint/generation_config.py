"""Reads a model's EOS tokens and default sampling parameters from its `generation_config.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from core.checkpoint.config import read_json
from core.errors import CheckpointError, RequestError
from core.messages.sampling_params import SamplingParams
from core.plan import Source

_NAME = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def eos_tokens(source: Source, model_config: Mapping[str, Any]) -> set[int]:
    """Return the EOS token ids from `config.json`, with its `text_config`, and from `generation_config.json`."""
    tokens: set[int] = set()
    text = nested if isinstance(nested := model_config.get("text_config"), dict) else {}
    for name, config in [("config.json", model_config), ("config.json: text_config", text), (_NAME, _read(source))]:
        try:
            given = msgspec.convert(config.get("eos_token_id"), int | list[int] | None)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{name}: eos_token_id is invalid: {error}") from error
        tokens.update([given] if isinstance(given, int) else given or [])
    return tokens


def sampling_defaults(source: Source) -> dict[str, Any]:
    """Return the validated sampling parameters that the model's publisher recommends."""
    defaults = {name: value for name, value in _read(source).items() if name in _SAMPLING and value is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"{_NAME}: {error}; --sampling-defaults openai does without it") from error
    return defaults


def _read(source: Source) -> dict[str, Any]:
    path = Path(source.folder, _NAME)
    return read_json(path) if path.exists() else {}
