"""`core new-plugin`: writes an installable package with a working backend, model family, weight or chat format."""

import re
import shutil
from importlib.metadata import distributions
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from core.api import API_VERSION
from core.errors import CoreError, UsageError
from core.plan import KINDS
from core.planning.inputs.plugins.clashes import Claim
from core.planning.inputs.plugins.declarations import names_of
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION, Registry

_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?")
_PINS: dict[str, str] = {kind: spec.pin for kind, spec in KINDS.items()}
_MODULES = {"speculative": "worker", "family": "model", "format": "codec", "chat": "parser"}
_MODELS = {
    "moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "dispatch": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "recurrent": "Qwen/Qwen3.5-0.8B",
    "family": "LGAI-EXAONE/EXAONE-4.0-1.2B",
}
_TURNS_ON = {"lora": "--enable-lora ", "dispatch": "--tp-size 2 "}
_NOUNS = {"family": "model family", "format": "weight format", "chat": "chat format"}


def write_plugin(kind: str, name: str, registry: Registry) -> str:
    """Write a plugin into the new folder `name`, and return the next steps to print."""
    package, module = "core_" + re.sub("[-_]+", "_", name.lower()), _MODULES.get(kind, "kernel")
    model = _MODELS.get(kind, "HuggingFaceTB/SmolLM2-135M-Instruct")
    _check_name(kind, name, package, registry)
    pin = "--tool-call-parser" if kind == "chat" else _PINS.get(kind)
    fields = {
        "kind": kind,
        "name": name,
        "algorithm": name.upper(),
        "package": package,
        "module": module,
        "distribution": package.replace("_", "-"),
        "version": API_VERSION,
        "model": model,
        "pin": f"{_TURNS_ON.get(kind, '')}{pin} {name}" if pin else "",
        "noun": _noun(kind),
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md" if kind in _PINS else f"{kind}/README.md",
        f"{package}/__init__.py": f"{kind}/declaration.py",
        f"{package}/{module}.py": f"{kind}/{module}.py",
        "tests/test_claims.py": "test_claims.py",
    }
    serving = [f"core serve {model} {fields['pin']}".strip()]
    if kind == "format":
        templates[f"{package}/export.py"] = "format/export.py"
        serving = [f"python -m {package}.export {model} exported", "core serve exported --gemm-backend torch"]
    texts = {
        path: (files("core.cli.backends") / f"templates/{each}.in").read_text() for path, each in templates.items()
    }
    _write(Path(name), {path: Template(text).substitute(fields) for path, text in texts.items()})
    steps = [f"pip install -e ./{name}", f"core verify {kind}:{name}", *serving]
    return "\n  ".join([f"Wrote {name}/. Next:", *steps])


def _noun(kind: str) -> str:
    return _NOUNS.get(kind, f"{kind} backend")


def _check_name(kind: str, name: str, package: str, registry: Registry) -> None:
    if not _NAME.fullmatch(name):
        rule = "up to 64 letters, digits, dashes and underscores, from a letter to a letter or digit"
        raise UsageError(f"{name!r} cannot be a plugin's name, which is {rule}")
    if name.lower() == "auto":
        raise UsageError("a backend cannot be called auto, which is what flags say for no backend in particular")
    if kind == "chat" and name == "none":
        raise UsageError("a chat format cannot be called none, which is what its flag says for no format")
    if kind == "dispatch" and name.lower() == "none":
        raise UsageError("a dispatch backend cannot be called none, which is what its flag says for no all-to-all")
    parsers = [own for each in registry.chat_formats if each.kind == "tool_call" for own in names_of(each)]
    backends = [each.plugin for each in registry.backends if each.kind == kind and name in names_of(each.backend)]
    if backends or name in {"family": registry.families, "format": registry.formats, "chat": parsers}.get(kind, ()):
        claim = Claim("tool_call" if kind == "chat" else kind, name)
        taken = backends[0] if backends else registry.owners.get(claim, CORE_DISTRIBUTION)
        raise UsageError(f"the {_noun(kind)} name {name} is taken by {taken}")
    for each in registry.of_kind("speculative") if kind == "speculative" else ():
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
