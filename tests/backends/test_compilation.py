"""The built-in Triton kernels compile for each GPU. All backends share one process, since it is slow to start."""

from importlib import import_module

import pytest

from core.testing.kernels import SHARED_MEMORY_KIB, assert_compiles

LAUNCHERS = [
    "attention",
    "verify_attention",
    "triton_mla",
    "triton_linear",
    "triton_lora",
    "triton_moe",
    "triton_microscaled",
    "triton_recurrent",
]
ALWAYS = {"sm89", "sm90"}  # sm89 has the least shared memory, and sm90 is the most used.


def launch_every_variant(architecture):
    for module in LAUNCHERS:
        import_module(f"tests.backends.test_{module}").launch_every_variant(architecture)
    import_module("tests.ops.test_quantized_ops").launch_every_variant(architecture)


@pytest.mark.parametrize(
    "architecture",
    [each if each in ALWAYS else pytest.param(each, marks=pytest.mark.slow) for each in SHARED_MEMORY_KIB],
)
def test_kernels_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_every_variant, architecture)
