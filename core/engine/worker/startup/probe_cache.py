"""Remembers on disk which kernels have passed the full probe, so that only a first start pays for it."""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec
import pynvml
import torch

from core.api import BuildContext
from core.engine.worker.startup.probe_cases import Probe
from core.plan import Binding, Plan
from core.utils.paths import cache_folder

logger = logging.getLogger(__name__)

_LARGEST_HASHED_BYTES = 4 * 2**20
"""The largest file whose content is hashed. A larger one, such as a kernel library, goes by its size and mtime."""


class ProbeCache:
    """Holds a small file for each pass, named by a hash of everything that could change the outcome.

    Failures are never stored. Ranks and servers may share the folder, since a file's name alone says that it passed.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._folder = cache_folder() / "probes"
        self._host = {"hardware": _hardware(device), "torch": str(torch.__version__), "libraries": plan.libraries}
        self._source_hash = cache(_source_hash)
        self._can_write = True

    def key(self, binding: Binding, context: BuildContext, probes: Sequence[Probe], storage: Sequence[str]) -> bytes:
        """Describes a full probe, as JSON. The modules of the kernel and of its `storage` must have been imported."""
        plan, need = self._plan, binding.need
        packages = {name.partition(":")[0].partition(".")[0] for name in (__name__, binding.factory, *storage)}
        described = self._host | {
            "kernel": [binding.factory, binding.activation_quant, binding.takes, *storage],
            "need": need,
            "source": {package: self._source_hash(package) for package in packages},
            "options": plan.options,
            "tuning": [each for each in plan.tuning if each.backend == binding.id],
            "bounds": [context.max_tokens, context.max_sequences, context.context_length],
            "probes": hashlib.sha256(msgspec.json.encode(probes)).hexdigest(),
        }
        return msgspec.json.encode(described, order="deterministic")

    def has_passed(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))  # noqa: PTH110 (`Path.exists` raises in a folder that cannot be read)

    def record_pass(self, key: bytes) -> None:
        if not self._can_write:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(key).write_bytes(key)
        except OSError as error:
            self._can_write = False
            logger.warning("Every start will probe in full until CORE_CACHE_DIR names a writable folder: %s", error)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{hashlib.sha256(key).hexdigest()}.json"


def _hardware(device: torch.device) -> str:
    """Describe the device for the cache key. The SM count matters: kernels size grids by it, and MIG changes it."""
    if device.type != "cuda":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    gpu = torch.cuda.get_device_properties(device)
    pynvml.nvmlInit()
    try:
        return f"{gpu.name}, {gpu.multi_processor_count} SMs, driver {pynvml.nvmlSystemGetDriverVersion()}"
    finally:
        pynvml.nvmlShutdown()


def _source_hash(package: str) -> str:
    """Hashes every file of an imported package. Its version would not do, as that stays when a kernel is edited."""
    module, digest = sys.modules[package], hashlib.sha256()
    folders = map(Path, getattr(module, "__path__", ()))
    files = [path for folder in folders for path in _files_under(folder)] or [Path(str(module.__file__))]
    for path in files:
        status = path.stat()
        digest.update(f"{path.name} {status.st_size}".encode())
        digest.update(b"%d" % status.st_mtime_ns if status.st_size > _LARGEST_HASHED_BYTES else path.read_bytes())
    return digest.hexdigest()


def _files_under(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        files += [Path(parent, name) for name in sorted(names)]
    return [path for path in files if path.is_file()]
