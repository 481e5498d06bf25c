"""Compile Triton kernels for a GPU that this machine need not have.

Triton's interpreter accepts code that the compiler rejects, and knows nothing of shared memory limits.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

SHARED_MEMORY_KIB = {"sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227}
"""The shared memory that one thread block may use, by architecture, from the CUDA programming guide."""


def assert_compiles(launch: Callable[[str], object], architecture: str) -> None:
    """Check that kernels compile for a key of `SHARED_MEMORY_KIB`, fit its shared memory, and have no `wgmma` race.

    `launch` must be a module-level function. It is called with the architecture in a new process, where launching a
    Triton kernel only compiles it, so its tensors can stay on the CPU.
    """
    module, compiler = launch.__module__, f"{__package__}.compile_only"
    output = run_without_interpreter(compiler, f"{module}:{launch.__name__}", architecture, importing=module)
    shared_memory, races = json.loads(output)
    limit = SHARED_MEMORY_KIB[architecture] * 1024
    assert shared_memory <= limit, f"a kernel uses {shared_memory} bytes of shared memory; {architecture} has {limit}"
    assert not races, f"these kernels overwrite the registers of a wgmma in flight: {races}"


def run_without_interpreter(module: str, *arguments: str, importing: str | None = None) -> str:
    """Run `python -m module` without Triton's interpreter, and return its standard output.

    The new process can import `importing`, which defaults to `module` and must already be imported here. This matters
    for test modules, which pytest can import without putting them on `sys.path`.
    """
    name = importing or module
    root = Path(str(sys.modules[name].__file__)).parents[name.count(".")]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    done = subprocess.run([sys.executable, "-m", module, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
