"""Compiling Triton kernels for a GPU that is not here.

The interpreter lets through code that the compiler rejects, and knows nothing of shared memory.
"""

import os
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

# For one block, from the CUDA programming guide.
SHARED_MEMORY_KIB = {"sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227}


def assert_compiles(launcher, architecture):
    """`launcher` is `module:function`. Called with the architecture, it launches kernels, which then only compile."""
    assert int(run_without_interpreter(__name__, launcher, architecture)) <= SHARED_MEMORY_KIB[architecture] * 1024


def run_without_interpreter(module, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        cwd=Path(__file__).parents[2],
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
    print(max(each.metadata.shared for each in compiled))


if __name__ == "__main__":
    _compile_only(*sys.argv[1:])
