"""Checks calls against a library's real signatures and annotations, where the library itself cannot run."""

import inspect
import sys
import types
import typing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest


def assert_call_fits(function, *args, **kwargs):
    """Binding alone would accept None for a number, so every value is held against its annotation too."""
    function = inspect.unwrap(function)
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    for name, hint in typing.get_type_hints(function).items():
        if name in arguments:
            assert _is_instance(arguments[name], hint), f"{function.__name__}({name}) must be {hint}"


def sgl_kernel_module(monkeypatch, name):
    """Import one real module of sgl_kernel without the package's `__init__`, which needs CUDA.

    The sources are those on the import path, or else the copy that `make test` puts in the environment.
    """
    if not hasattr(sys.modules.get("sgl_kernel"), "is_stand_in"):
        found = find_spec("sgl_kernel")
        package = types.ModuleType("sgl_kernel")
        package.__path__ = [str(Path(found.origin).parent if found else Path(sys.prefix, "share", "sgl_kernel"))]
        package.is_stand_in = True
        monkeypatch.setitem(sys.modules, "sgl_kernel", package)
    package = sys.modules["sgl_kernel"]
    if not Path(*package.__path__, f"{name}.py").exists():
        pytest.skip(f"needs sgl_kernel's {name}.py")
    setattr(package, name, import_module(f"sgl_kernel.{name}"))
    return getattr(package, name)


def check_trtllm_mla_shapes(query, kv_cache, latent_dim, rope_dim, top_k, block_tables):
    """Run FlashInfer's own check of these operands, which 0.7 renames."""
    from flashinfer.mla import _core

    check = getattr(_core, "_check_mla_functional_shape", None) or _core._check_trtllm_gen_mla_shape
    check(query, kv_cache, latent_dim, rope_dim, top_k, block_tables, kv_cache.shape[1])


def _is_instance(value, hint):
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_is_instance(value, member) for member in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    return hint is typing.Any or isinstance(value, origin or hint)
