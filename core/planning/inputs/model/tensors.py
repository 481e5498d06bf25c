"""Derives the tensors that a model's weight formats imply, sizes them, and checks them against the weight files."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product, repeat

from msgspec.structs import replace

from core.api import TensorSpec, WeightFormat, dtype_bytes
from core.api.models import LinearSite, Matrix, ModelDescription, Part, Tower
from core.api.needs import GQA_VARIANTS
from core.api.offers import Padding
from core.checkpoint.headers import TensorHeader
from core.plan import FormatPlan
from core.planning.problems import Problem
from core.planning.wording import some

Headers = Mapping[str, TensorHeader]

_FLOATS = frozenset({"float64", "float32", "float16", "bfloat16"})
_CACHE_SCALES = (
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
    *(f".{x}_proj.output_scale" for x in "qkv"),
)
_KV_SCALE_SPELLINGS = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "attn.{0}_scale", "kv_scale")
"""The names of the scale of `k` or `v`, within an attention module."""
_BUFFERS = (".inv_freq", ".original_inv_freq", ".cos_cached", ".sin_cached", ".position_ids", "._extra_state")
"""What some trainers save beside the weights: tables that follow from the config, and Transformer Engine's state."""
_NEVER_READ = (*_BUFFERS, *_CACHE_SCALES)


@dataclass(frozen=True, slots=True)
class Expected:
    """A tensor that a module must have in the checkpoint: its accepted names, shapes and dtype."""

    suffixes: tuple[str, ...]
    """The accepted endings of the tensor's name, after the module's name. Any one of them will do."""
    shapes: tuple[tuple[int, ...], ...]
    dtype: str | None
    other_dtypes: tuple[str, ...] = ()

    def find(self, module: str, headers: Headers) -> str | None:
        """Return the tensor's full name in the checkpoint, or None if the module lacks it."""
        for suffix in self.suffixes:
            if (name := module + suffix) in headers:
                return name
        return None

    def takes_dtype(self, dtype: str) -> bool:
        """Whether a tensor stored in `dtype` is acceptable. Plain floating-point types are interchangeable."""
        is_plain_float = self.dtype is None or self.dtype in _FLOATS
        return dtype in (self.dtype, *self.other_dtypes) or (is_plain_float and dtype in _FLOATS)


def expected_tensor(matrix: Matrix, part: Part, spec: TensorSpec) -> Expected:
    """Describe the tensor that `spec` requires on disk for one module of a matrix."""
    spec = matrix.on_disk(spec)
    shapes = spec.shapes_on_disk(part.rows, matrix.columns, matrix.experts if matrix.stacked_on_disk else 0)
    suffixes = tuple(f".{suffix}" for suffix in (spec.suffix, *spec.aliases))
    return Expected(suffixes, shapes, spec.dtype, spec.other_dtypes)


def weight_bytes(
    model: ModelDescription,
    formats: Mapping[str, WeightFormat | FormatPlan],
    dtype: str,
    padding: Mapping[str, Padding] | None = None,
) -> int:
    """Return the memory that the model's weights take. `formats` and `padding` are by the name of the site."""
    total = sum(math.prod(each.shape) * dtype_bytes(each.dtype or dtype) for each in model.tensors.values())
    for site in model.weighted_sites:
        specs = list(formats[site.name].tensors)
        if isinstance(site, LinearSite) and site.expanded:
            specs = [TensorSpec("weight")]
        specs += [TensorSpec("bias", block=(1, 0))] if site.bias else []
        for matrix, (down, across) in zip(
            site.matrices, (padding or {}).get(site.name) or repeat((1, 1)), strict=False
        ):
            if f"{matrix.parts[0].name}.weight" not in model.tensors:
                rows, columns = matrix.rows + -matrix.rows % down, matrix.columns + -matrix.columns % across
                sizes = (math.prod(s.shape(rows, columns)) * dtype_bytes(s.dtype or dtype) for s in specs)
                total += sum(sizes) * (matrix.experts or 1)
    return total


def is_plain(module: str, headers: Headers) -> bool:
    """Whether the checkpoint stores a module's weight in a plain floating-point type."""
    return (header := headers.get(f"{module}.weight")) is not None and header.dtype in _FLOATS


def has_cache_scales(headers: Headers) -> bool:
    """Whether the checkpoint holds calibrated scales for a quantized KV cache or attention."""
    return any(name.endswith(_CACHE_SCALES) for name in headers)


def with_kv_scales(model: ModelDescription, headers: Headers) -> ModelDescription:
    """Give each GQA site the names of its KV scales, if the checkpoint has one number for keys and one for values."""

    def scales(site: str) -> tuple[str, ...]:
        found = []
        for part in "kv":
            names = (f"{site}.{each.format(part)}" for each in _KV_SCALE_SPELLINGS)
            found += [name for name in names if name in headers and math.prod(headers[name].shape) == 1][:1]
        return tuple(found) if len(found) == 2 else ()

    sites = (
        replace(site, kv_scales=scales(site.kv_source or site.name)) if site.variant in GQA_VARIANTS else site
        for site in model.attentions
    )
    return replace(model, attentions=tuple(sites))


def header_problems(model: ModelDescription, formats: Mapping[str, WeightFormat], headers: Headers) -> list[Problem]:
    """Compare the safetensors headers with the model, and report missing, extra, misshapen and mistyped tensors."""
    missing, misshapen, mistyped, accounted_for = [], [], [], set()
    for module, tensor in expected_tensors(model, formats):
        if (name := tensor.find(module, headers)) is None:
            missing.append(" or ".join(module + suffix for suffix in tensor.suffixes))
            continue
        accounted_for.add(name)
        header = headers[name]
        if header.shape not in tensor.shapes:
            misshapen.append(f"{name} ({list(header.shape)}, not {list(tensor.shapes[0])})")
        if not tensor.takes_dtype(header.dtype):
            mistyped.append(f"{name} ({header.dtype}, not {tensor.dtype or 'a plain float'})")
    ignored = never_read(formats)
    unexpected = [
        name
        for name in headers
        if not (name in accounted_for or name.endswith(ignored) or name.startswith(model.unused_prefixes))
    ]
    faults = {
        "lack": list(dict.fromkeys(missing)),
        "hold tensors that the config does not describe:": unexpected,
        "disagree with the config on the shape of": list(dict.fromkeys(misshapen)),
        "have the wrong dtype for": list(dict.fromkeys(mistyped)),
    }
    return [Problem(f"the weight files {fault} {some(names)}") for fault, names in faults.items() if names]


def never_read(formats: Mapping[str, WeightFormat]) -> tuple[str, ...]:
    """Return the endings of the names of tensors that a checkpoint may hold, but that are not weights."""
    return *_NEVER_READ, *{f".{suffix}" for each in formats.values() for suffix in each.ignored_suffixes}


def tower_faults(tower: Tower, headers: Headers) -> list[str]:
    """Return what keeps the weight files from filling the tensors that a tower lists."""
    wanted = {tower.prefix + name: shape for name, shape in tower.tensors.items()}
    found = {name: headers[name] for name in wanted if name in headers}
    faults = {
        "lack": [name for name in wanted if name not in found],
        "disagree with the config on the shape of": [name for name in found if found[name].shape != wanted[name]],
        "must not quantize": [name for name in found if found[name].dtype not in _FLOATS],
    }
    return [f"the weight files {fault} {some(names)}" for fault, names in faults.items() if names]


def expected_tensors(model: ModelDescription, formats: Mapping[str, WeightFormat]) -> Iterator[tuple[str, Expected]]:
    """Yield every tensor that the checkpoint must hold, paired with the name of its module."""
    for name, tensor in model.tensors.items():
        narrower = ("int32",) if tensor.dtype == "int64" else ()  # Exporters save tables of indices in either.
        yield name, Expected(("",), (tensor.shape,), tensor.dtype, narrower)
    for site in model.weighted_sites:
        for matrix in site.matrices:
            for part in matrix.parts:
                stacked = (matrix.experts,) if matrix.stacked_on_disk else ()
                modules = [part.module(expert) for expert in range(1 if stacked else matrix.experts or 1)]
                yield from product(modules, [expected_tensor(matrix, part, s) for s in formats[site.name].tensors])
                if site.bias:
                    yield from product(modules, [Expected((".bias",), ((*stacked, part.rows),), None)])
