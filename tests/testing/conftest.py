"""Fixtures that write and install throwaway plugins."""

import tomllib
from itertools import count
from pathlib import Path

import pytest

from core.cli.main import main
from tests.planning.conftest import core, plan  # noqa: F401

NUMBERS = count()


@pytest.fixture
def scaffold(tmp_path, monkeypatch):
    """`scaffold(kind, old, new, ...)` runs `core new-plugin`, edits the source, and returns the plugin's name.

    Core finds the plugin by its own entry point, as if pip had installed it. Each has a new name, because its modules
    stay imported.
    """

    def write(kind, *edits):
        monkeypatch.chdir(tmp_path)
        folder = tmp_path / (name := f"acme-{next(NUMBERS)}")
        assert main(["new-plugin", kind, name]) == 0
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            (source,) = [each for each in folder.glob("core_*/*.py") if old in each.read_text()]
            source.write_text(source.read_text().replace(old, new))
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        ((entry, module),) = project["entry-points"]["core.plugins"].items()
        install(monkeypatch, folder, project["name"], entry, module)
        return name

    return write


@pytest.fixture
def one_file_plugin(tmp_path, monkeypatch):
    """`one_file_plugin(file, old, new, ...)` installs an edited copy of a file in outside/, and returns its name."""

    def write(file, *edits):
        source, name = (Path(__file__).parent / "outside" / file).read_text(), f"acme_{next(NUMBERS)}"
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        (folder := tmp_path / name).mkdir()
        (folder / f"{name}.py").write_text(source)
        install(monkeypatch, folder, f"core-{name}", name, name)
        return name

    return write


def install(monkeypatch, folder, distribution, entry, module):
    """Make a plugin discoverable, by writing the metadata that pip would and adding its folder to the path."""
    (info := folder / f"{distribution.replace('-', '_')}-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(f"[core.plugins]\n{entry} = {module}\n")
    monkeypatch.syspath_prepend(folder)
