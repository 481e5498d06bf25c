"""The saved releases, and the command line as these checks run it.

Nothing in this folder may import an internal module of core, or anything from the rest of `tests`.
"""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from core.cli.main import main

RELEASES_FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(each for each in RELEASES_FOLDER.iterdir() if each.is_dir())
MODELS = json.loads(Path(__file__).with_name("models.json").read_text())
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux only")


def read(release, name):
    return json.loads((release / name).read_text())


def write_model(parent, name):
    """A folder with the config of one of `MODELS`, and no weights."""
    (folder := parent / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    return folder


@dataclass
class Finished:
    status: int
    output: str
    errors: str


def core(*words):
    """Runs the `core` command in this process."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
    return Finished(status, output.getvalue(), errors.getvalue())


def assert_none(faults):
    faults = list(faults)
    assert not faults, "\n".join(["a released interface is broken:", *faults])
