"""Access to the Hugging Face hub and its mirrors, using only two requests: a model's info, and one file by name.

Some mirrors have no tree listing, which `snapshot_download` and `HfFileSystem` need, and report a different commit from
one response to the next. Import this module only for a hub id: importing the hub client takes longer than planning
does.
"""

import io
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Annotated, Any
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from core.errors import CheckpointError
from core.plan import Source
from core.utils.disk import full_disk_message

_COMMIT = r"^[0-9a-f]{40}\Z"
_RETRIED_STATUSES = (429, *range(500, 600))
_PARALLEL_DOWNLOADS = 8
_READ_AHEAD_BYTES = 2**17  # Most safetensors headers fit, and so take one request.
_FILES_OF_COMMIT: dict[tuple[str, str], list[str]] = {}
"""File names by (repo, commit).

They are cached because a mirror that later reports another commit may no longer have this one's info.
"""


class _Sibling(msgspec.Struct):
    rfilename: str


class _ModelInfo(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=_COMMIT)]
    siblings: list[_Sibling]


def snapshot(repo: str, patterns: Sequence[str], revision: str | None, cache_dir: str | None) -> Source:
    """Resolve a revision to a commit, and download the files that match `patterns`, without progress bars.

    If the hub is unreachable, return the cached snapshot of that revision.
    """
    revision = revision or "main"
    root = Path(cache_dir or constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model")).absolute()
    ref, is_commit = root / "refs" / revision, bool(re.match(_COMMIT, revision))

    def source_at(commit: str) -> Source:
        return Source(str(root / "snapshots" / commit), repo, commit, cache_dir)

    commit = revision
    if (repo, revision) not in _FILES_OF_COMMIT:
        with _hub_errors(repo):
            try:
                info = _model_info(repo, revision)
            except errors.RevisionNotFoundError:
                raise
            except Exception:
                cached = source_at(ref.read_text() if not is_commit and ref.is_file() else revision)
                if Path(cached.folder).is_dir():
                    return cached
                raise
        commit = revision if is_commit else info.sha
        _FILES_OF_COMMIT[repo, commit] = [each.rfilename for each in info.siblings]
    wanted = [name for name in _FILES_OF_COMMIT[repo, commit] if any(fnmatchcase(name, each) for each in patterns)]
    with _without_progress_bars():
        download(source_at(commit), wanted)
    if not is_commit:
        with suppress(OSError), _replacing(ref) as new_ref:  # The cache may be mounted read-only.
            new_ref.write_text(commit)
    return source_at(commit)


def listed_files(source: Source) -> Sequence[str]:
    """Return the names of the commit's files on the hub, or none if `snapshot` could not reach it."""
    return _FILES_OF_COMMIT.get((str(source.repo), str(source.revision)), ())


def download(source: Source, files: Sequence[str]) -> None:
    """Download files of the source's commit into its folder. Those that the cache already has cost no request."""
    assert source.repo
    repo = source.repo

    def download_one(file: str) -> None:
        found = hf_hub_download(repo, file, revision=source.revision, cache_dir=source.cache_dir)
        # The client caches a file under the commit in the response, which on a mirror may not be the requested one.
        if not (wanted := Path(source.folder, file)).exists():
            with _replacing(wanted) as link:
                shutil.copyfile(found, link, follow_symlinks=False)

    with _hub_errors(repo), ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download_one, files))


def open_remote(source: Source, file: str) -> IO[bytes]:
    """Open a file on the hub, to read parts of it by range request. Raises `FileNotFoundError` if it is not there."""
    assert source.repo
    return io.BufferedReader(_RemoteFile(source.repo, source.revision, file), _READ_AHEAD_BYTES)


class _RemoteFile(io.RawIOBase):
    def __init__(self, repo: str, revision: str | None, file: str) -> None:
        self._repo = repo
        self._position = 0
        try:
            with _hub_errors(repo):
                self._url = hf_hub_url(repo, file, revision=revision)
                self._start, self._size = self._read_range(0, _READ_AHEAD_BYTES)
        except CheckpointError as error:
            # Check the status: a mirror's 404 lacks the header that makes the client raise `EntryNotFoundError`.
            if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
                raise FileNotFoundError(file) from cause
            raise

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        content = self._start[start:stop]
        if not content and start < stop:
            with _hub_errors(self._repo):
                content, _ = self._read_range(start, stop)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _read_range(self, start: int, stop: int) -> tuple[bytes, int]:
        """Return the bytes from `start` to `stop`, and the size of the whole file."""
        response = _get(self._url, {"Range": f"bytes={start}-{stop - 1}"})
        if response.status_code == 206:
            return response.content, int(response.headers["Content-Range"].rpartition("/")[2])
        return response.content[start:stop], len(response.content)  # HTTP lets a server ignore the range.


def _model_info(repo: str, revision: str) -> _ModelInfo:
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
    # Retry HTTP errors but not connection errors, so that an offline host falls back to its cache at once.
    return msgspec.json.decode(_get(url, {}, retry_on_exceptions=()).content, type=_ModelInfo)


def _get(url: str, headers: dict[str, str], **retrying: Any) -> Any:
    """GET with the user's token, retrying after 429 and 5xx. The client's own calls for these requests do not retry."""
    response = http_backoff(
        "GET",
        url,
        headers=build_hf_headers() | headers,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_status_codes=_RETRIED_STATUSES,
        **retrying,
    )
    hf_raise_for_status(response)
    return response


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then rename it to `path`, so that other ranks never see a partly written file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    yield temporary
    temporary.replace(path)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    if were_shown := not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    """Convert any HTTP, network or disk error from the hub client into a one-line `CheckpointError`."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{repo} is neither a folder nor a hub model that you can read") from error
    except Exception as error:
        if message := full_disk_message(error):
            raise CheckpointError(f"while downloading {repo}, {message}, or give another --download-dir") from error
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(f"{repo} is not a folder, and the hub did not supply it: {cause}") from error
