"""Has a fallback family describe a model in a subprocess, since it imports torch, and keeps the answer on disk."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import redirect_stdout, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec

from core.api.models import Config, ModelDescription, ModelFamily
from core.errors import CheckpointError
from core.utils.paths import cache_folder

_LIBRARIES = ("core-serve", "transformers", "torch")


class _Question(msgspec.Struct):
    describe: str
    """The `module:attribute` of the family's `describe`."""
    config: dict[str, Any]
    on_disk: list[str]


class _Answer(msgspec.Struct):
    model: ModelDescription | None = None
    refusal: str = ""
    asked: list[str] = []
    """The config's keys that the family read."""


def inspect_model(family: ModelFamily, config: Config, on_disk: Collection[str]) -> ModelDescription:
    """Return what `family.describe` would, or raise its `CheckpointError`, without importing torch in this process."""
    module = family.describe.__module__
    question = _Question(f"{module}:{family.describe.__qualname__}", dict(config.values), sorted(on_disk))
    key = msgspec.json.encode([question, _versions(), _source_hash(module)], order="deterministic")
    path = cache_folder() / "descriptions" / f"{hashlib.sha256(key).hexdigest()}.json"
    try:
        answer = msgspec.json.decode(path.read_bytes(), type=_Answer)
    except (OSError, msgspec.DecodeError):
        # A process that has torch already, such as one that embeds the engine, has nothing to gain from another.
        answer = _answer(question) if "torch" in sys.modules else _ask_subprocess(question)
        if answer.model:  # A refusal may be for want of a library, which can be installed.
            _save(path, answer)
    config.asked.update(answer.asked)
    if answer.model is None:
        raise CheckpointError(answer.refusal)
    return answer.model


def _answer(question: _Question) -> _Answer:
    config = Config(question.config)
    try:
        return _Answer(resolve_name(question.describe)(config, question.on_disk), asked=sorted(config.asked))
    except CheckpointError as error:
        return _Answer(refusal=str(error))


def _ask_subprocess(question: _Question) -> _Answer:
    # -P keeps a file in the working directory, which may be the checkpoint's, from shadowing a library.
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.json.encode(question),
        capture_output=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"its subprocess ended with status {done.returncode}: {last_line}")
    return msgspec.json.decode(done.stdout, type=_Answer)


def _save(path: Path, answer: _Answer) -> None:
    """Write the cache's file in one step, as several nodes may share the folder. It is fine if that is impossible."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(msgspec.json.encode(answer))
        partial.replace(path)


def _versions() -> list[str]:
    versions = []
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(version(name))
    return versions


def _source_hash(module: str) -> str:
    """Hash the Python files of a module's package, since a version stays the same when the code is edited."""
    file = Path(str(sys.modules[module].__file__))
    files = sorted(file.parent.rglob("*.py")) if sys.modules[module].__package__ else [file]
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = _answer(msgspec.json.decode(sys.stdin.buffer.read(), type=_Question))
    sys.stdout.buffer.write(msgspec.json.encode(result))
