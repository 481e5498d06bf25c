"""The backends' Triton kernels compile for GPUs that are not here. They share a process, which is slow to start."""

from importlib import import_module

import pytest

from core.testing.kernels.compilation import SHARED_MEMORY_KIB, assert_compiles

LAUNCHERS = [
    *(
        f"tests.backends.test_{each}"
        for each in ("attention", "verify_attention", "triton_mla", "triton_linear", "triton_moe")
    ),
    "plugins.attn_nsa.tests.test_kernels",
]
ALWAYS = {"sm89", "sm90"}  # The least shared memory, and the most used.


def launch_every_variant(architecture):
    for module in LAUNCHERS:
        import_module(module).launch_every_variant(architecture)


@pytest.mark.parametrize(
    "architecture",
    [each if each in ALWAYS else pytest.param(each, marks=pytest.mark.slow) for each in SHARED_MEMORY_KIB],
)
def test_kernels_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_every_variant, architecture)
