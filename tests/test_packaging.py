"""What an installation outside the checkout gets. The other tests run on an editable one, which hides such faults."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from setuptools import Distribution

import core

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(each.parent for each in ROOT.glob("plugins/*/pyproject.toml"))
PACKAGES = {ROOT: "core"} | {each: f"core_{each.name}" for each in PLUGINS}
DISTRIBUTIONS = {
    "PIL": "pillow",
    "deep_gemm": "sgl-deep-gemm",
    "flashinfer": "flashinfer-python",
    "pynvml": "nvidia-ml-py",
    "sgl_kernel": "sglang-kernel",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
    "core": "core-serve",
}
"""The distribution of each module whose name differs."""
each_project = pytest.mark.parametrize("project", PACKAGES, ids=PACKAGES.get)


def metadata(project):
    return tomllib.loads((project / "pyproject.toml").read_text())["project"]


def required(project, extras):
    optional = metadata(project)["optional-dependencies"]
    lines = [*metadata(project)["dependencies"], *(line for extra in extras for line in optional.get(extra, ()))]
    return {canonicalize_name(Requirement(each).name) for each in lines}


@pytest.fixture(scope="module")
def imports():
    return pytest.importorskip("grimp").build_graph(
        *PACKAGES.values(), include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )


@each_project
def test_a_wheel_holds_every_file_of_its_package(project, monkeypatch):
    monkeypatch.chdir(project)
    distribution = Distribution({"script_name": "setup.py"})
    distribution.parse_config_files()
    build = distribution.get_command_obj("build_py")
    build.ensure_finalized()
    data = [Path(folder, name) for _, folder, _, names in build.get_data_files_without_manifest() for name in names]
    files = [each for each in Path(PACKAGES[project]).rglob("[!.]*") if each.is_file() and each.suffix != ".pyc"]
    assert {*map(Path, build.get_source_files()), *data} == set(files)


@each_project
def test_a_package_imports_only_what_it_requires(project, imports):
    package = PACKAGES[project]
    imported = {
        name.partition(".")[0]
        for module in {package, *imports.find_descendants(package)}
        for name in imports.find_modules_directly_imported_by(module)
        if name != "pytest" or not module.startswith("core.testing.")  # Only tests import those modules.
    }
    needed = {
        canonicalize_name(DISTRIBUTIONS.get(each, each)) for each in imported - sys.stdlib_module_names - {package}
    }
    assert needed <= required(project, ["cuda", "nixl"]) | required(ROOT, ["media"] if project == ROOT else [])


def test_the_plugins_have_cores_version():
    """Pip leaves an installed distribution in place if the one at a git URL has the same version."""
    assert {metadata(each)["version"] for each in PLUGINS} == {core.__version__}
