"""Finding and reading a model on a hub mirror."""

import io
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import save

from core.checkpoint import hub
from core.checkpoint.headers import TensorHeader
from core.checkpoint.metadata import read_metadata
from core.checkpoint.source import fetch, locate
from core.errors import CheckpointError
from tests.support.mirror import serve_mirror

TENSORS = {"large": torch.zeros(1024, 1024), "small": torch.zeros(3, dtype=torch.bfloat16)}
HEADERS = {"large": TensorHeader("float32", (1024, 1024)), "small": TensorHeader("bfloat16", (3,))}
WEIGHTS = "model.safetensors"


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    files = {"config.json": b"{}", "tokenizer.json": b"[]", "README.md": b"unwanted", WEIGHTS: save(TENSORS)}
    with serve_mirror(files) as mirror:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(constants, "ENDPOINT", mirror.url)
        template = mirror.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "_FILES_OF_COMMIT", {})
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))
        huggingface_hub.close_session()  # A session reads the proxy variables as it opens.
        yield mirror
    huggingface_hub.close_session()


def metadata(**options):
    return read_metadata("org/tiny", revision=None, cache_dir=None, weights=True, **options)


def download_all():
    """Fetch a model as a server does: the config, then the tokenizer at the same commit, then the weights."""
    source = metadata().source
    assert locate("org/tiny", ["tokenizer*"], source.revision, None) == source
    fetch(source, [WEIGHTS])
    return source


def test_files_of_one_commit_end_in_one_folder_whatever_commits_the_mirror_reports(mirror):
    source = download_all()
    del mirror.files["README.md"]
    assert {path.name: path.read_bytes() for path in Path(source.folder).iterdir()} == mirror.files
    assert mirror.revisions == {source.revision}


def test_the_tokenizer_comes_though_the_mirror_has_forgotten_the_commit(mirror):
    commit = metadata().source.revision
    mirror.refusals[commit] = [404]
    assert Path(locate("org/tiny", ["tokenizer*"], commit, None).folder, "tokenizer.json").exists()


def test_a_commit_that_the_user_names_is_the_one_fetched(mirror):
    source = locate("org/tiny", ["config.json"], commit := "a" * 40, None)
    assert Path(source.folder).name == commit and mirror.revisions == {commit}


def test_a_new_commit_with_the_same_weights_downloads_nothing_again(mirror):
    first = download_all()
    mirror.asked.clear()
    fetch(second := locate("org/tiny", ["config.json"], None, None), [WEIGHTS])
    assert second.folder != first.folder and Path(second.folder, WEIGHTS).exists() and not mirror.asked


@pytest.mark.parametrize("outage", ["offline", "failing"])
def test_a_cached_model_needs_no_hub(outage, mirror, monkeypatch):
    source = download_all()
    hub._FILES_OF_COMMIT.clear()  # As in a new process.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    mirror.refusals = {"main": [503] * 99, source.revision: [503] * 99}
    assert download_all() == source
    with pytest.raises(CheckpointError, match="org/other is not a folder, and the hub did not supply it"):
        locate("org/other", ["config.json"], None, None)


@pytest.mark.parametrize("refused", ["main", WEIGHTS])
def test_model_info_and_header_reads_are_retried_after_429_and_5xx(refused, mirror):
    mirror.refusals[refused] = [429, 500, 503, 520]
    assert metadata().headers == HEADERS
    assert not mirror.refusals[refused] and mirror.sent_bytes < len(mirror.files[WEIGHTS]) / 10


@pytest.mark.parametrize("refused", [WEIGHTS, "generation_config.json"])
def test_a_file_that_keeps_failing_is_an_error_and_never_taken_as_absent(refused, mirror):
    mirror.files["generation_config.json"] = b"{ }"
    mirror.refusals[refused] = [503] * 99
    with pytest.raises(CheckpointError, match="the hub did not supply it"):
        metadata()


def test_a_header_longer_than_the_first_read_is_read_whole(mirror):
    mirror.files[WEIGHTS] = save(TENSORS, metadata={"note": "x" * 300_000})
    assert metadata().headers == HEADERS


def test_missing_and_truncated_weights_are_named(mirror):
    mirror.files[WEIGHTS] = mirror.files[WEIGHTS][:-1]
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} of org/tiny is truncated"):
        metadata()
    del mirror.files[WEIGHTS]
    with pytest.raises(CheckpointError, match=f"org/tiny has no {WEIGHTS}"):
        metadata()
    with pytest.raises(CheckpointError, match="org/tiny has neither"):
        metadata(is_draft=True)


def test_a_pickled_draft_is_outlined_without_downloading_it(mirror):
    del mirror.files[WEIGHTS]
    torch.save(TENSORS, pickled := io.BytesIO())
    mirror.files["pytorch_model.bin"] = pickled.getvalue()
    found = metadata(is_draft=True)
    assert (found.files, found.headers) == (("pytorch_model.bin",), HEADERS)
    assert mirror.sent_bytes < len(pickled.getvalue()) / 5
