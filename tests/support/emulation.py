"""Torch stand-ins for FlashInfer's Blackwell kernels, written from the library's launchers.

They read operands as the kernels do, so a plugin gets the right answer out of them only by preparing its weights
in the right way. They prove nothing about the kernels themselves.
"""

import inspect
import itertools
from functools import wraps
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.functional import linear, silu

from core.api import LinearNeed
from core.backends.storage.codecs import dequantize_blocks
from core.testing.kernels.building import matrix_case
from tests.support.formats import FORMATS
from tests.support.signatures import assert_call_fits

E4M3 = torch.float8_e4m3fn


def stand_in(monkeypatch, module, emulation):
    """Replace the function of the same name. The emulation gets one object of arguments, real defaults included."""
    real = getattr(module, emulation.__name__)

    @wraps(real)
    def call(*positional, **arguments):
        assert_call_fits(real, *positional, **arguments)
        bound = inspect.signature(real).bind(*positional, **arguments)
        bound.apply_defaults()
        return emulation(SimpleNamespace(**bound.arguments))

    monkeypatch.setattr(module, emulation.__name__, call)


def autotuned_token_counts(monkeypatch, module, name, operand_name):
    """A list that gets the token count of each call of `module.name` that FlashInfer's real autotuner would tune."""
    from flashinfer.autotuner import AutoTuner

    counts, function = [], getattr(module, name)

    def call(**arguments):
        if AutoTuner.get().is_tuning_mode:
            counts.append(len(arguments[operand_name]))
        return function(**arguments)

    monkeypatch.setattr(module, name, call)
    return counts


def warm_up(case, token_counts):
    """Warm up the kernel of a `matrix_case`, on the case's weights."""
    case.run.func.__self__.warm_up(case.weights, token_counts)


def operand(tensor, dtype, *shape):
    """Kernels take raw pointers, so all of this has to hold."""
    assert (tensor.dtype, tuple(tensor.shape)) == (dtype, shape)
    assert tensor.is_contiguous()
    assert tensor.numel()
    return tensor


def _swizzled_offsets(rows, columns):
    """Where each scale goes in the 128 x 4 layout, by `get_sf_out_offset_128x4`, and the padded size."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tiles_across = -(-columns // 4)
    tile = row // 128 * tiles_across + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4, -(-rows // 128) * tiles_across * 512


def _swizzle(scales):
    offsets, size = _swizzled_offsets(*scales.shape[-2:])
    out = scales.new_zeros(*scales.shape[:-2], size)
    out[..., offsets] = scales
    return out.flatten()


def unswizzle(scales, rows, columns):
    offsets, size = _swizzled_offsets(rows, columns)
    return scales.view(torch.uint8).view(size)[offsets].view(E4M3)


def block_scale_interleave(call):
    return _swizzle(operand(call.unswizzled_sf, torch.uint8, *call.unswizzled_sf.shape))


def _to_fp4(x, global_scale):
    """By the library's own torch reference. Its kernel saturates a block's scale, which a cast does not."""
    from flashinfer.trace.templates.quantize import _fp4_quantize_reference

    limit = 6 * 448 / global_scale.item()
    return _fp4_quantize_reference(x.float().clamp(-limit, limit), global_scale)


def fp4_quantize(call):
    assert (call.sf_vec_size, call.sf_use_ue8m0, call.is_sf_8x4_layout) == (16, False, False)
    assert call.input.dtype in (torch.bfloat16, torch.float16)
    x = operand(call.input, call.input.dtype, *call.input.shape)
    values, scales = _to_fp4(x, operand(call.global_scale, torch.float32, 1))
    scales = scales.view(torch.uint8)
    return values, _swizzle(scales).view(-1, -(-scales.shape[1] // 4) * 4) if call.is_sf_swizzled_layout else scales


def from_fp4(values, block_scales):
    from flashinfer.trace.templates.moe import _unpack_fp4_e2m1

    return _unpack_fp4_e2m1(values) * block_scales.view(E4M3).float().repeat_interleave(16, dim=1)


def from_fp8_blocks(values, scales):
    return dequantize_blocks({"weight": values, "weight_scale": scales})


def round_fp4(x):
    return from_fp4(*_to_fp4(x, x.new_ones(())))


def round_fp8(x):
    return x.clamp(-448, 448).to(E4M3).float()


def mixture(x, experts, shares, first_expert, matrices, factors=None, rounding=lambda x: x):
    """`matrices` yields each local expert's ([up; gate], down); `factors` multiply its gate, up and down products."""
    out = torch.zeros_like(x)
    for index, (up_gate, down) in enumerate(matrices):
        tokens, choices = torch.where(experts == first_expert + index)
        if len(tokens):
            for_gate, for_up, for_down = (1, 1, 1) if factors is None else (each[index] for each in factors)
            up, gate = linear(x[tokens], up_gate.float()).chunk(2, dim=1)
            product = linear(rounding(silu(gate * for_gate) * up * for_up), down.float()) * for_down
            out.index_add_(0, tokens, product * shares[tokens, choices, None])
    return out


def uneven_case(backend, need):
    """A `matrix_case` in which experts, and the two halves of a join, all have scales of their own."""
    name = FORMATS[need.weight_format].quantize
    quantize = resolve_name(name)
    joined_rows = need.rows if isinstance(need, LinearNeed) else 2 * need.intermediate
    # Some input scales are so narrow that a kernel which used them for all would clip.
    gains, calibrations = itertools.cycle([0.4, 1.5, 0.8]), itertools.cycle([0.01, 1.0, 0.02])
    generator = torch.Generator().manual_seed(0)

    def quantize_part(matrix):
        # NVFP4's tolerance is wide: a misplaced block scale shows only if its neighbours are far from it.
        octaves = torch.randint(-3, 2, (len(matrix), -(-matrix.shape[1] // 16)), generator=generator)
        sizes = octaves.exp2().repeat_interleave(16, dim=1)[:, : matrix.shape[1]].to(matrix)
        tensors = dict(quantize(matrix * sizes * next(gains)))
        if "input_scale" in tensors:
            tensors["input_scale"] = tensors["input_scale"] * next(calibrations)
        return tensors

    def quantize_apart(matrix):
        parts = [quantize_part(part) for part in matrix.chunk(2 if len(matrix) == joined_rows else 1)]
        return {suffix: torch.cat([part[suffix] for part in parts]) for suffix in parts[0]}

    with patch(name.replace(":", "."), quantize_apart):
        return matrix_case(backend, need)
