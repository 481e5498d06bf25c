"""`core new-plugin`: writes an installable package with a working backend, as a starting point for a plugin."""

import re
import shutil
from importlib.metadata import distributions
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from core.api import API_VERSION, Kind
from core.errors import CoreError, UsageError
from core.planning.inputs.registry import Registry

_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?")
_PINS = {
    "quant": "--gemm-backend",
    "moe": "--moe-runner-backend",
    "attention": "--attention-backend",
    "speculative": "--speculative-algorithm",
}
_DENSE, _WITH_EXPERTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def write_plugin(kind: Kind, name: str, registry: Registry) -> str:
    """Write a plugin into the new folder `name`, and return the next steps to print."""
    package, module = "core_" + re.sub("[-_]+", "_", name.lower()), "worker" if kind == "speculative" else "kernel"
    _check_name(kind, name, package, registry)
    fields = {
        "kind": kind,
        "name": name,
        "algorithm": name.upper(),
        "package": package,
        "module": module,
        "distribution": package.replace("_", "-"),
        "version": API_VERSION,
        "model": _WITH_EXPERTS if kind == "moe" else _DENSE,
        "pin": f"{_PINS[kind]} {name}",
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{package}/__init__.py": f"{kind}/declaration.py",
        f"{package}/{module}.py": f"{kind}/{module}.py",
        "tests/test_claims.py": "test_claims.py",
    }
    texts = {path: (files("core.cli") / f"templates/{each}.in").read_text() for path, each in templates.items()}
    _write(Path(name), {path: Template(text).substitute(fields) for path, text in texts.items()})
    steps = [f"pip install -e ./{name}", f"core verify {kind}:{name}", f"core serve {fields['model']} {fields['pin']}"]
    return "\n  ".join([f"Wrote {name}/. Next:", *steps])


def _check_name(kind: Kind, name: str, package: str, registry: Registry) -> None:
    if not _NAME.fullmatch(name):
        rule = "up to 64 letters, digits, dashes and underscores, from a letter to a letter or digit"
        raise UsageError(f"{name!r} cannot be a backend's name, which is {rule}")
    if name.lower() == "auto":
        raise UsageError("a backend cannot be called auto, which is what flags say for no backend in particular")
    if taken := registry.find(kind, name):
        raise UsageError(f"the {kind} backend name {name} is taken by {taken.plugin}")
    for each in registry.of_kind(kind) if kind == "speculative" else ():
        if any(name.upper() in offer.traits["algorithm"] for offer in each.backend.offers):
            raise UsageError(f"the algorithm {name.upper()} is taken by {each.plugin}")
    if find_spec(package) or any(distributions(name=package)):
        raise UsageError(f"its package would be {package}, and installing it would replace one of that name")


def _write(folder: Path, texts: dict[str, str]) -> None:
    try:
        folder.mkdir()
    except OSError as error:
        raise CoreError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        for path, text in texts.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
    except OSError as error:
        shutil.rmtree(folder)
        raise CoreError(f"cannot write in {folder}: {error.strerror}") from error
