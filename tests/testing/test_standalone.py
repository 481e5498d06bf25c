"""A plugin's tests must run from a copy of its folder, as a third party's do: with only core installed beside it."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(each.parent for each in ROOT.glob("plugins/*/pyproject.toml"))
# These would disturb the outer run. The first also runs several full garbage collections.
WITHOUT_PLUGINS = [f"-pno:{each}" for each in ("unraisableexception", "faulthandler", "logging")]


@contextmanager
def repository_hidden(plugin):
    """Make the checkout unimportable in this process, except for core and this plugin's own package."""
    siblings = {package.name for each in PLUGINS if each != plugin for package in each.glob("core_*")}
    hidden = {each.stem for each in ROOT.iterdir() if each.suffix == ".py" or any(each.glob("*.py"))} - {"core"}

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in {*hidden, *siblings, "plugins"}]

    saved, path = {name: sys.modules.pop(name) for name in loaded()}, sys.path
    sys.modules.update(dict.fromkeys(siblings))  # They are installed, and None makes importing them fail.
    sys.path = [each for each in path if Path(each).resolve() != ROOT.resolve()]
    try:
        yield
    finally:
        for name in loaded():
            del sys.modules[name]
        sys.modules.update(saved)
        sys.path = path


@pytest.fixture
def collect_copy(tmp_path, monkeypatch):
    """`collect_copy(plugin)` collects a copy's tests and resolves their fixtures, and returns pytest's exit code.

    It runs no test, and stays in this process, where torch and transformers are already imported.
    """
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setattr(pytest.mark, "_markers", set())  # pytest remembers the outer run's markers.

    def collect(plugin, extra_test=""):
        copy = shutil.copytree(plugin, tmp_path / plugin.name, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / "tests/test_extra.py").write_text(extra_test)
        monkeypatch.chdir(copy)
        with repository_hidden(plugin):
            return pytest.main(["--setup-plan", "--quiet", "--assert=plain", "--capture=sys", *WITHOUT_PLUGINS])

    return collect


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda each: each.name)
def test_a_plugins_tests_are_collected_from_a_copy_outside_the_checkout(collect_copy, plugin):
    # Nothing is collected if every test module is skipped because its kernel library is missing.
    assert collect_copy(plugin) in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


@pytest.mark.parametrize(
    ("extra_test", "cause"),
    [
        ("from tests.support.formats import FORMATS", "No module named 'tests.support'"),
        ("import plugins.attn_nsa.tests.support", "No module named 'plugins'"),
        ("import core_attn_nsa", "import of core_attn_nsa halted"),
        ("def test_it(tiny): pass", "fixture 'tiny' not found"),
        ("import pytest\n@pytest.mark.hub\ndef test_it(): pass", "'hub' not found"),
    ],
    ids=["repository's tests", "sibling's tests", "sibling's package", "repository's fixture", "repository's marker"],
)
def test_a_copy_that_depends_on_the_checkout_is_caught(collect_copy, capsys, extra_test, cause):
    assert collect_copy(ROOT / "plugins/spec_eagle", extra_test) != pytest.ExitCode.OK
    assert cause in capsys.readouterr().out


def test_installing_core_enables_no_pytest_plugin():
    assert not [each for each in entry_points(group="pytest11") if each.module.partition(".")[0] == "core"]


def test_importing_core_testing_imports_no_test_framework_and_no_kernel_library():
    program = "import sys, core.testing.kernels, core.testing.libraries; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "core.testing" in imported
    assert not {"pytest", "transformers", "triton", "flashinfer", "sgl_kernel"}.intersection(imported)
