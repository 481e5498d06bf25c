"""Helpers for paths: user-supplied paths, core's cache folder and the `PATH` variable."""

import os
import sysconfig
from pathlib import Path


def typed_path(text: str) -> Path:
    """Convert a user-supplied path to a `Path`, expanding `~` as a shell does.

    `~name` for an unknown user is left unchanged, whereas `Path.expanduser` would raise.
    """
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder() -> Path:
    """Return core's folder for recomputable files: `CORE_CACHE_DIR`, or else `core` in the user's cache folder."""
    default = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/core"
    return typed_path(os.environ.get("CORE_CACHE_DIR") or default)


def add_scripts_to_path() -> None:
    """Append this Python environment's scripts folder to `PATH`, for this process and its children.

    Kernel libraries start build tools such as `ninja` by name. pip installs those beside `core`, in a folder that
    is on `PATH` only while the virtual environment is activated.
    """
    if (scripts := sysconfig.get_path("scripts")) not in (folders := os.get_exec_path()):
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])
