"""Which format each linear layer is stored in, which tensors that implies, and whether the files agree."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from core.api import UNQUANTIZED, dtype_bytes
from core.checkpoint.headers import TensorHeader
from core.description import ModelDescription
from core.planning.problems import Edit, Problem
from core.planning.registry import Registry
from core.planning.wording import some

_FLOATS = frozenset({"float64", "float32", "float16", "bfloat16"})


@dataclass(frozen=True, slots=True)
class Expected:
    shape: tuple[int, ...]
    dtype: str | None = None
    """None for any float type, as in `TensorSpec`."""


def match_formats(model: ModelDescription, quantization: Mapping[str, Any], registry: Registry) -> dict[str, str]:
    """By site. What no format claims is unquantized."""

    def format_of(module: str) -> str:
        claims = (each.name for each in registry.formats.values() if each.match(quantization, module))
        return UNQUANTIZED if f"{module}.weight" in model.tensors else next(claims, UNQUANTIZED)

    return {site.name: format_of(site.parts[0].name) for site in model.linears}


def format_problems(
    formats: Mapping[str, str], quantization: Mapping[str, Any], wanted: str | None, registry: Registry
) -> Iterator[Problem]:
    found = sorted(set(formats.values()))
    if quantization and found == [UNQUANTIZED]:
        method = quantization.get("quant_method") or quantization.get("quant_algo") or "an unnamed method"
        installed = ", ".join(registry.formats)
        yield Problem(f"the checkpoint is quantized with {method}, which no installed format reads ({installed})")
    elif wanted is not None and wanted not in found:
        message = f"--quantization is {wanted}, but the checkpoint's weights are {', '.join(found)}"
        yield Problem(message, (Edit.drop("quantization"),))


def expected_tensors(model: ModelDescription, formats: Mapping[str, str], registry: Registry) -> dict[str, Expected]:
    tensors = {name: Expected(shape) for name, shape in model.tensors.items()}
    for site in model.linears:
        for part in site.parts:
            for spec in registry.formats[formats[site.name]].tensors:
                tensors[f"{part.name}.{spec.suffix}"] = Expected(spec.shape(part.rows, site.columns), spec.dtype)
            if site.bias:
                tensors[f"{part.name}.bias"] = Expected((part.rows,))
    return tensors


def total_bytes(tensors: Mapping[str, Expected], dtype: str) -> int:
    return sum(math.prod(tensor.shape) * dtype_bytes(tensor.dtype or dtype) for tensor in tensors.values())


def header_problems(
    expected: Mapping[str, Expected], headers: Mapping[str, TensorHeader], unused_suffixes: tuple[str, ...]
) -> Iterator[Problem]:
    found = [(name, tensor, headers[name]) for name, tensor in expected.items() if name in headers]
    faults = {
        "lack": [name for name in expected if name not in headers],
        "hold tensors that the config does not describe:": [
            name for name in headers if name not in expected and not name.endswith(unused_suffixes)
        ],
        "disagree with the config on the shape of": [
            f"{name} ({list(header.shape)}, not {list(tensor.shape)})"
            for name, tensor, header in found
            if header.shape != tensor.shape
        ],
        "have the wrong dtype for": [
            f"{name} ({header.dtype}, not {tensor.dtype or 'a plain float'})"
            for name, tensor, header in found
            if header.dtype not in ({tensor.dtype} if tensor.dtype else _FLOATS)
        ],
    }
    return (Problem(f"the weight files {fault} {some(names)}") for fault, names in faults.items() if names)
