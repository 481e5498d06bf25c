# mypy: ignore-errors
"""Compiling Triton kernels for a GPU that is not here.

The interpreter lets through code that the compiler rejects, and knows nothing of shared memory.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from tempfile import NamedTemporaryFile

from core.testing.kernels.sass import clobbered_operands

# For one block, from the CUDA programming guide.
SHARED_MEMORY_KIB = {"sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227}


def assert_compiles(launcher, architecture):
    """`launcher` is `module:function`. Called with the architecture, it launches kernels, which then only compile."""
    shared_memory, races = json.loads(
        run_without_interpreter(__name__, f"{launcher.__module__}:{launcher.__name__}", architecture)
    )
    assert shared_memory <= SHARED_MEMORY_KIB[architecture] * 1024
    assert not races, f"these kernels overwrite the registers of a wgmma in flight: {races}"


def run_without_interpreter(module, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def _compile_only(launcher, architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", int(architecture.removeprefix("sm")), 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    def compiler(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    compiled = []
    triton.runtime.driver.set_active(Driver())
    JITFunction.__getitem__ = compiler
    resolve_name(launcher)(architecture)
    on_hopper = {each.hash: each for each in compiled if "wgmma" in each.asm["ptx"]}.values()
    races = [(each.name, found[0]) for each in on_hopper if (found := clobbered_operands(_disassemble(each)))]
    print(json.dumps([max(each.metadata.shared for each in compiled), races]))


def _disassemble(kernel):
    from triton import knobs

    with NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True)


if __name__ == "__main__":
    _compile_only(*sys.argv[1:])
