"""Finding a model's files, in a folder or on the Hugging Face hub.

`core.checkpoint.hub` is imported only for a hub id, because the hub's client takes longer to load than a whole plan.
"""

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
    """Resolve a folder or hub id. From the hub, download those of `files` (patterns) that it has."""
    path = typed_path(name)
    if path.is_dir():
        return Source(str(path.resolve()))
    if path.exists():
        raise CheckpointError(f"{name} is a file; give the folder that holds the model")
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}")
    from core.checkpoint.hub import snapshot

    return snapshot(name, files, revision, cache_dir and str(typed_path(cache_dir)))


def fetch(source: Source, files: Sequence[str]) -> None:
    """Download, with progress bars, whichever of the files are not here yet."""
    with _FETCHING:
        if source.repo and (missing := _missing(source, files)):
            from core.checkpoint.hub import download

            began = time.time()
            download(source, missing)
            _remove_stale_parts(source, missing, began)


def fetch_ahead(source: Source, files: Sequence[str]) -> None:
    """Begin what a later `fetch` waits for. A download cannot be stopped, and holds up an orderly exit."""

    def attempt() -> None:
        with suppress(CheckpointError):  # `fetch` tries again, and reports it.
            fetch(source, files)

    if source.repo and _missing(source, files):
        import_module("core.checkpoint.hub")  # Two threads that import it at once could each get half.
        threading.Thread(target=attempt, daemon=True).start()


def _missing(source: Source, files: Sequence[str]) -> list[str]:
    return [file for file in files if not Path(source.folder, file).exists()]


def _remove_stale_parts(source: Source, files: Sequence[str], before: float) -> None:
    """A process that is killed leaves the file that it was writing, and the hub's client never looks at that again."""
    for file in files:
        whole = Path(source.folder, file).resolve()
        for part in whole.parent.glob(f"{whole.name}.*.incomplete"):
            with suppress(OSError):
                if part.stat().st_mtime < before:  # Where locks do not work, another node may be writing a newer one.
                    part.unlink()
