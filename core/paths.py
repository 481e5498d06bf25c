"""Paths that users type, and where core keeps its own files."""

import os
from pathlib import Path


def typed_path(text: str) -> Path:
    """With `~` expanded as a shell does it: the name of an unknown user stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder() -> Path:
    """Where core keeps what it can compute again: `CORE_CACHE_DIR`, or else `core` in the user's cache folder."""
    default = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/core"
    return typed_path(os.environ.get("CORE_CACHE_DIR") or default)
