"""Finding a model's files, in a folder or on the Hugging Face hub.

`huggingface_hub` is imported only for a hub id, because it takes longer to load than a whole plan.
"""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name

from core.errors import CheckpointError
from core.paths import typed_path
from core.plan import Source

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
    cache_dir = cache_dir and str(typed_path(cache_dir))
    folder = _snapshot(name, files, revision, cache_dir, quiet=True)
    # The folder is named after the commit: later downloads must not follow a branch that has moved.
    return Source(folder, name, Path(folder).name, cache_dir)


def fetch(source: Source, files: Sequence[str]) -> None:
    """Download, with progress bars, whichever of the files are not here yet."""
    with _FETCHING:
        if source.repo and (missing := _missing(source, files)):
            began = time.time()
            _snapshot(source.repo, missing, source.revision, source.cache_dir, quiet=False)
            _remove_stale_parts(source, missing, began)


def fetch_ahead(source: Source, files: Sequence[str]) -> None:
    """Begin what a later `fetch` waits for. A download cannot be stopped, and holds up an orderly exit."""

    def attempt() -> None:
        with suppress(CheckpointError):  # `fetch` tries again, and reports it.
            fetch(source, files)

    if source.repo and _missing(source, files):
        resolve_name("huggingface_hub:snapshot_download")  # Two threads that import it at once could each get half.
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


def _snapshot(repo: str, files: Sequence[str], revision: str | None, cache_dir: str | None, quiet: bool) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    silence = quiet and not are_progress_bars_disabled()
    if silence:
        disable_progress_bars()
    try:
        with hub_errors(repo):
            return snapshot_download(repo, revision=revision, cache_dir=cache_dir, allow_patterns=list(files))
    finally:
        if silence:
            enable_progress_bars()


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn whatever the hub's client raises, from HTTP, the network or the disk, into one line."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{repo} is neither a folder nor a hub model that you can read") from error
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(f"{repo} is not a folder, and the hub did not supply it: {cause}") from error
