"""The interpreter lets through code that the compiler rejects, and knows nothing of shared memory."""

import os
import subprocess
import sys

import pytest

# For one block, from the CUDA programming guide.
SHARED_MEMORY_KIB = {"sm80": 163, "sm89": 99, "sm90": 227}


@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_kernels_compile_and_fit(architecture, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", architecture],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) <= SHARED_MEMORY_KIB[architecture] * 1024
