"""The process behind `assert_compiles`. It prints the most shared memory that a kernel uses, and any races."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from tempfile import NamedTemporaryFile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from core.testing.kernels.sass import clobbered_operands


class _Driver:
    """A Triton driver that reports a GPU of the given architecture, without touching CUDA."""

    def __init__(self, architecture: str) -> None:
        self._target = GPUTarget("cuda", int(architecture.removeprefix("sm")), 32)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_instead_of_launching(architecture: str) -> list[Any]:
    """Make every later launch in this process only compile its kernel. Returns a list that collects those kernels."""
    compiled: list[Any] = []

    def compiler(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    triton.runtime.driver.set_active(_Driver(architecture))
    JITFunction.__getitem__ = compiler
    return compiled


def _main(launcher: str, architecture: str) -> None:
    compiled = compile_instead_of_launching(architecture)
    resolve_name(launcher)(architecture)
    assert compiled, f"{launcher} launched no Triton kernel"
    on_hopper = {each.hash: each for each in compiled if "wgmma" in each.asm["ptx"]}.values()
    races = [(each.name, found[0]) for each in on_hopper if (found := clobbered_operands(_disassemble(each)))]
    print(json.dumps([max(each.metadata.shared for each in compiled), races]))


def _disassemble(kernel: Any) -> str:
    with NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
