"""Reads JSON configs, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from core.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-16 and byte-order marks.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def read_utf8(path: Path) -> bytes:
    """Return a text file's content as plain UTF-8, even if it was saved with a byte-order mark or as UTF-16."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).encode()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error
