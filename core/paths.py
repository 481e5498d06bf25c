import os
from pathlib import Path


def typed_path(text: str) -> Path:
    """With `~` expanded as a shell does it: the name of an unknown user stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
