"""Replace a library's functions with stand-ins, and check each call against the real signature and annotations."""

import inspect
import sys
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Any
from unittest import SkipTest

import torch

if TYPE_CHECKING:
    from pytest import MonkeyPatch

StandIn = Callable[[SimpleNamespace], object]
"""A function named after a library function. Its one argument has that function's arguments as attributes."""


def assert_call_fits(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Check that the arguments bind to the function's signature, and that each value matches its annotation.

    Binding alone would accept None where a number belongs. The function is not called.
    """
    function = inspect.unwrap(function)
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    for name, hint in typing.get_type_hints(function).items():
        if name in arguments:
            assert _is_instance(arguments[name], hint), f"{function.__name__}({name}) must be {hint}"


def stand_in(
    monkeypatch: "MonkeyPatch", module: ModuleType, emulation: StandIn, misannotated: Container[str] = ()
) -> None:
    """Replace the module's function of the same name as `emulation`, and check every call with `assert_call_fits`.

    `emulation` receives one object whose attributes are the call's arguments, including the real function's defaults.
    It must itself check the keywords in `misannotated`, whose annotations in the library are wrong.
    """
    real = getattr(module, emulation.__name__)

    @wraps(real)
    def call(*positional: object, **arguments: object) -> object:
        checked = {name: each for name, each in arguments.items() if name not in misannotated}
        assert_call_fits(real, *positional, **checked)
        bound = inspect.signature(real).bind(*positional, **arguments)
        bound.apply_defaults()
        return emulation(SimpleNamespace(**bound.arguments))

    monkeypatch.setattr(module, emulation.__name__, call)


def operand(tensor: torch.Tensor, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Check a tensor's dtype and shape, and that it is contiguous and not empty; then return it.

    Kernels take raw pointers, so they rely on all of this without checking it.
    """
    found = tensor.dtype, tuple(tensor.shape)
    assert found == (dtype, shape), f"the operand must be {(dtype, shape)}, but is {found}"
    assert tensor.is_contiguous(), "the operand is not contiguous"
    assert tensor.numel(), "the operand is empty"
    return tensor


def import_without_init(monkeypatch: "MonkeyPatch", name: str) -> ModuleType:
    """Import `package.module` without running the package's `__init__`, which may need CUDA.

    The sources are those on the import path, or else those unpacked in the environment's `share/<package>` folder.
    The test is skipped if neither has the module.
    """
    package_name, module_name = name.split(".")
    if not hasattr(sys.modules.get(package_name), "is_stand_in"):
        found = find_spec(package_name)
        folder = Path(found.origin).parent if found and found.origin else Path(sys.prefix, "share", package_name)
        package = ModuleType(package_name)
        vars(package).update(__path__=[str(folder)], is_stand_in=True)
        monkeypatch.setitem(sys.modules, package_name, package)
    package = sys.modules[package_name]
    if not Path(*package.__path__, f"{module_name}.py").exists():
        raise SkipTest(f"needs {package_name}'s {module_name}.py")
    setattr(package, module_name, module := import_module(name))
    return module


def stand_in_package(monkeypatch: "MonkeyPatch", name: str, by_module: Mapping[str, Sequence[StandIn]]) -> ModuleType:
    """Return a package that exports only stand-ins, for a library that cannot be imported without CUDA.

    `by_module` lists the stand-ins under the submodule that defines each real function. A function that the installed
    release lacks is left out, so a call to it fails as it would with the real library.
    The test is skipped on a GPU, where the real library may be in use.
    """
    if torch.cuda.is_available():
        raise SkipTest("the stand-ins are for hosts without a GPU")
    for module_name, emulations in by_module.items():
        module = import_without_init(monkeypatch, f"{name}.{module_name}")
        for each in (each for each in emulations if hasattr(module, each.__name__)):
            stand_in(monkeypatch, module, each)
            setattr(sys.modules[name], each.__name__, getattr(module, each.__name__))
    return sys.modules[name]


def _is_instance(value: object, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, UnionType):
        return any(_is_instance(value, member) for member in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    return hint is Any or isinstance(value, origin or hint)
