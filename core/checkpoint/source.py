"""Finds a model's files, in a folder or on the Hugging Face hub.

`core.checkpoint.hub` is imported only for a hub id, because importing the hub client takes longer than planning does.
"""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from core.errors import CheckpointError
from core.plan import Source
from core.utils.paths import typed_path

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FETCHING = threading.Lock()


def locate(name: str, files: Sequence[str], revision: str | None, cache_dir: str | None) -> Source:
    """Resolve a folder or hub id to a `Source`. For a hub id, download the files that match the patterns in `files`."""
    path = typed_path(name)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise CheckpointError(f"cannot open {name}: {error.strerror}") from error
    if is_folder and not os.access(path, os.X_OK):
        raise CheckpointError(f"this user has no permission to enter the folder {name}")
    if is_folder:
        return Source(str(path.resolve()))
    if exists:
        raise CheckpointError(f"{name} is a file; give the folder that holds the model")
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}")
    from core.checkpoint.hub import snapshot

    return snapshot(name, files, revision, cache_dir and str(typed_path(cache_dir)))


def file_names(source: Source) -> frozenset[str]:
    """Return the names of a model's files: those in its folder and, for a hub id, those not yet downloaded."""
    try:
        names = frozenset(path.name for path in Path(source.folder).iterdir())
    except FileNotFoundError:  # Nothing of this commit has been downloaded.
        names = frozenset()
    except OSError as error:
        raise CheckpointError(f"cannot list {source.folder}: {error.strerror}") from error
    if not source.repo:
        return names
    from core.checkpoint.hub import listed_files

    return names.union(listed_files(source))


def fetch(source: Source, files: Sequence[str]) -> None:
    """Download any of these files that are not yet on disk, with progress bars."""
    with _FETCHING:
        if source.repo and (missing := _missing(source, files)):
            from core.checkpoint.hub import download

            began = time.time()
            download(source, missing)
            _remove_stale_parts(source, missing, began)


def fetch_ahead(source: Source, files: Sequence[str]) -> None:
    """Start downloading files in the background; a later `fetch` waits for them.

    A download cannot be cancelled, and delays a normal exit of the process.
    """

    def attempt() -> None:
        with suppress(CheckpointError):  # The later `fetch` retries, and reports the error.
            fetch(source, files)

    if source.repo and _missing(source, files):
        # Import it here: two threads that import it at once could each see a partly initialized module.
        import_module("core.checkpoint.hub")
        threading.Thread(target=attempt, daemon=True).start()


def _missing(source: Source, files: Sequence[str]) -> list[str]:
    return [file for file in files if not Path(source.folder, file).exists()]


def _remove_stale_parts(source: Source, files: Sequence[str], before: float) -> None:
    """Delete the partial downloads that a killed process left behind, which the hub client never reuses or removes."""
    for file in files:
        whole = Path(source.folder, file).resolve()
        for part in whole.parent.glob(f"{whole.name}.*.incomplete"):
            with suppress(OSError):
                # Keep newer ones: where file locks do not work, another node may be writing one.
                if part.stat().st_mtime < before:
                    part.unlink()
