"""Numerical checks of linear and MoE kernels: random layers in any weight format, against dequantized references."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import (
    ActivationQuant,
    BuildContext,
    ExpertWeights,
    LinearKernel,
    MoEKernel,
    TensorSpec,
    Weights,
    torch_dtype,
)
from core.checkpoint.assembly import dequantizer
from core.kernel_checks.causes import blaming
from core.kernel_checks.compare import assert_close, assert_close_in_blocks
from core.kernel_checks.graphs import capture
from core.kernel_checks.guards import guarded
from core.kernel_checks.updates import STALE, update_in_place
from core.ops import eager

# Expert weights repeat with this period, so that generating hundreds takes no longer than a few.
_DISTINCT_EXPERTS = 7
_NEAR_TIE = 1e-4
"""A token is a near tie if changing its router logits by this much changes its top-k. Routers may disagree on it."""
_FEW_TERMS = 48
"""Widens the tolerance for narrow experts, which have too few terms to average out quantization error.

In FP8, the worst of many tokens has an error of 0.19 at width 16, and 0.09 at width 128.
"""
_SMALL_ERROR = 0.01
_GROSS_ERROR = 0.3
_LARGE_LOGIT = 128.0
_LARGE_ACTIVATION = 256


class Codec(Protocol):
    """The fields of a `WeightFormat` that a check needs to generate and dequantize weights."""

    @property
    def tensors(self) -> Sequence[TensorSpec]: ...

    @property
    def dequantize(self) -> str: ...

    @property
    def quantize(self) -> str | None: ...


class _Random:
    """Generates the random weights and inputs of one layer, seeded by the layer number."""

    def __init__(self, context: BuildContext, codec: Codec, layer: int = 0) -> None:
        self._context = context
        self._codec = codec
        self._generator = torch.Generator(context.device).manual_seed(layer)
        self._magnitude = 0.75**layer  # So that two layers differ in their scales too.
        self.dequantize = dequantizer(codec.dequantize)

    def uniform(self, *shape: int, bound: float = 1.7) -> Tensor:
        return torch.empty(shape, device=self._context.device).uniform_(-bound, bound, generator=self._generator)

    def activations(self, *shape: int) -> Tensor:
        return self.uniform(*shape).to(self._context.dtype)

    def tokens(self, count: int, columns: int) -> Tensor:
        """Return activations whose magnitude varies by token and by group of features, to expose mixed-up scales."""
        octaves = self.uniform(count, -(-columns // 128), bound=1.49).round() + self.uniform(count, 1).sign() / 2
        sizes = (octaves - 1.5).exp2().repeat_interleave(128, dim=1)[:, :columns]
        return (self.uniform(count, columns) * sizes).to(self._context.dtype)

    def routing_bias(self, experts: int) -> Tensor:
        """Return a routing bias that is exact in bfloat16. Some routers round it, which would change a near tie."""
        return self.uniform(experts, bound=25).round() / 256

    def fused(self, rows: int, columns: int, gain: float = 1.0) -> Mapping[str, Tensor]:
        """Return a fused matrix: two halves that are quantized separately, if the format allows that."""
        if not all(spec.block[0] and rows % (2 * spec.block[0]) == 0 for spec in self._codec.tensors):
            return self.matrix(rows, columns, gain)
        first, second = (self.matrix(rows // 2, columns, gain * magnitude) for magnitude in (1.4, 0.8))
        return {suffix: torch.cat([first[suffix], second[suffix]]) for suffix in first}

    def matrix(self, rows: int, columns: int, magnitude: float = 1.0) -> Mapping[str, Tensor]:
        """Return the format's tensors for one random matrix."""
        if self._codec.quantize is None:
            return {spec.suffix: self._noise(spec, rows, columns) for spec in self._codec.tensors}
        matrix = self.uniform(rows, columns, bound=2 * magnitude * self._magnitude * columns**-0.5)
        # Vary the magnitude by block, so that the scales differ and a kernel that mixes them up fails.
        for axis, stretch in [(0, 1), (0, 128), (1, 16), (1, 64), (1, 128)]:
            indices = torch.arange(matrix.shape[axis], device=matrix.device)
            matrix.mul_((0.5 + 0.4 * ((indices // stretch + 1) % 3)).unsqueeze(1 - axis))
        tensors: Mapping[str, Tensor] = resolve_name(self._codec.quantize)(matrix.to(self._context.dtype))
        return tensors

    def _noise(self, spec: TensorSpec, rows: int, columns: int) -> Tensor:
        dtype = torch_dtype(spec.dtype) if spec.dtype else self._context.dtype
        noise = self.uniform(*spec.shape(rows, columns), bound=1)
        if dtype.is_floating_point:
            return (noise if spec.block == (1, 1) else noise.abs() / columns).to(dtype)
        limits = torch.iinfo(dtype)
        return (limits.min + (noise.double() + 1) / 2 * (limits.max - limits.min)).to(dtype)


class MatrixCase(ABC):
    """The base of `LinearCase` and `MoECase`: one layer of random weights, prepared by the kernel under test.

    Each `layer` number gives different weights.
    """

    weights: Any
    run: Callable[..., Tensor]
    _width: int
    _activation_quant: ActivationQuant

    @abstractmethod
    def inputs(self, tokens: int) -> list[Tensor]:
        """Generate new random arguments for `run`."""

    @abstractmethod
    def large_inputs(self, tokens: int) -> list[Tensor]:
        """Generate arguments for `run` with values as large as a real model's outliers."""

    @abstractmethod
    def _reference(self, *inputs: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """Return the reference output for the arguments of `run`, and each token's typical norm for `assert_close`."""

    def check(self, tokens: int, replay: bool = False) -> None:
        """Check the kernel on `tokens` random tokens. With `replay`, capture it on other inputs and replay the
        graph.
        """
        self.check_on(self.inputs(tokens), replay)

    def check_on(self, inputs: list[Tensor], replay: bool = False) -> Tensor:
        """Run the kernel on these inputs, fail unless its result is close to the reference, and return the result."""
        result, shape = _result(self.run, self.inputs, inputs, replay), (len(inputs[0]), self._width)
        assert_close_in_blocks(result, shape, self._reference, inputs, self._activation_quant)
        return result

    def check_update(self, fresh: "MatrixCase", tokens: int) -> None:
        """Run this layer, overwrite its weights with those of `fresh`, and run it again. Both cases are spent."""
        self.check(tokens)
        inputs = fresh.inputs(tokens)
        expected, usual = fresh._reference(*inputs)
        update_in_place(self.weights, fresh.weights)
        with blaming(STALE):
            assert_close(_result(self.run, self.inputs, inputs, replay=False), expected, self._activation_quant, usual)

    def wrong_outputs(self, tokens: int) -> list[int]:
        """Run `tokens` random tokens, and return the output features that are far from the reference."""
        inputs = self.inputs(tokens)
        expected, _ = self._reference(*inputs)
        errors = (self.run(*inputs) - expected).norm(dim=0) / expected.norm(dim=0)
        features: list[int] = (~(errors <= _GROSS_ERROR)).nonzero().flatten().tolist()
        return features

    def checker_up_to(self, most: int) -> Callable[[int], None]:
        """Return a check of any number of tokens up to `most`. All its calls share one computation of the reference."""
        drawn = self.inputs(most)
        expected, usual = self._reference(*drawn)

        def check(tokens: int) -> None:
            # Take the last tokens, so that a stale buffer from an earlier call cannot pass by chance.
            last = slice(most - tokens, most)
            result = _result(self.run, self.inputs, [each[last].clone() for each in drawn], replay=False)
            assert_close(result, expected[last], self._activation_quant, usual[last])

        return check


class LinearCase(MatrixCase):
    """A test case for a `LinearKernel`: one layer of random weights in the format `codec`, and its reference."""

    def __init__(
        self, kernel: LinearKernel[Any], codec: Codec, activation_quant: ActivationQuant = "none", layer: int = 0
    ) -> None:
        need, self._random = kernel.need, _Random(kernel.context, codec, layer)
        self._columns, self._width, self._activation_quant = need.columns, need.rows, activation_quant
        tensors = self._random.fused(need.rows, need.columns)
        bias = self._random.activations(need.rows) if need.bias else None
        self._matrix = self._random.dequantize(tensors).to(torch.float32, copy=True)
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._column_norms = self._matrix.norm(dim=0)
        self.weights = kernel.prepare(Weights(tensors, bias, self._random.dequantize))
        self.run = partial(kernel.run, self.weights)

    def inputs(self, tokens: int) -> list[Tensor]:
        return [self._random.tokens(tokens, self._columns)]

    def large_inputs(self, tokens: int) -> list[Tensor]:
        """Generate large activations, unless the kernel quantizes them, since a static scale may then saturate."""
        return [each * (_LARGE_ACTIVATION if self._activation_quant == "none" else 1) for each in self.inputs(tokens)]

    def _reference(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return linear(x.float(), self._matrix, self._bias), (x.float() * self._column_norms).norm(dim=1)


class MoECase(MatrixCase):
    """A test case for a `MoEKernel`: one layer of random experts in the format `codec`, and its reference.

    With expert parallelism, the kernel is given the last rank's experts.
    """

    def __init__(
        self, kernel: MoEKernel[Any], codec: Codec, activation_quant: ActivationQuant = "none", layer: int = 0
    ) -> None:
        self._need = need = kernel.need
        self._width = need.hidden
        self._random, self._activation_quant = _Random(kernel.context, codec, layer), activation_quant
        distinct = range(min(need.local_experts, _DISTINCT_EXPERTS))
        first = self._random.fused if need.gated else self._random.matrix
        gain = need.swiglu_limit or 1.0  # So that many features reach the limit, and a kernel that ignores it fails.
        self._gate_ups = [first(need.gate_up_rows, need.hidden, gain) for _ in distinct]
        self._downs = [_calibrated(self._random.matrix(need.hidden, need.intermediate), gain**2) for _ in distinct]
        self._bias = self._random.routing_bias(need.experts) if need.routing == "sigmoid_biased" else None
        self._first = need.experts - need.local_experts
        self._gate_up_biases, self._down_biases = (
            self._random.activations(len(distinct), rows) * size if need.bias else None
            for rows, size in ((need.gate_up_rows, gain / 4), (need.hidden, gain**2 / 8))
        )
        stacks = self._stacked(self._gate_ups, self._gate_up_biases), self._stacked(self._downs, self._down_biases)
        self.weights = kernel.prepare(ExpertWeights(*stacks, self._first, self._bias))
        self.run = partial(kernel.run_routed if need.routed else kernel.run, self.weights)

    def inputs(self, tokens: int) -> list[Tensor]:
        return self._with_logits(self._random.uniform(tokens, self._need.experts))

    def large_inputs(self, tokens: int) -> list[Tensor]:
        """Generate router logits whose exponentials overflow or underflow, but whose top-k is still unambiguous."""
        need, order = self._need, self._random.uniform(tokens, self._need.experts).argsort(dim=1)
        if need.routing != "sigmoid_biased":
            signs = 1 - 2 * (torch.arange(tokens, device=order.device)[:, None] % 2)
            return self._with_logits(order * (4 / need.experts) + signs * _LARGE_LOGIT)
        # Saturated sigmoids tie, so give a token only one at each extreme. With top-1, omit the low one: the selected
        # expert needs a nonzero weight to renormalize.
        logits = self._random.uniform(tokens, need.experts).masked_fill(order == 0, _LARGE_LOGIT)
        return self._with_logits(logits.masked_fill(order == 1, -_LARGE_LOGIT) if need.top_k > 1 else logits)

    def _with_logits(self, logits: Tensor) -> list[Tensor]:
        """Return random activations with `logits`, in which near ties are replaced by an unambiguous token's logits."""
        tokens, nudge = len(logits), self._random.uniform(*logits.shape, bound=_NEAR_TIE)
        above, below = (eager.route(self._need, logits + each, self._bias)[0].sort().values for each in (nudge, -nudge))
        if (clear := (above == below).all(dim=1)).any():
            logits[~clear] = logits[clear][0]
        return [self._random.tokens(tokens, self._need.hidden), *self._routing_inputs(logits)]

    def _routing_inputs(self, logits: Tensor) -> list[Tensor]:
        """Return the logits, or for `run_routed` ids and weights. The latter do not sum to 1."""
        if not self._need.routed:
            return [logits]
        experts, topk_weights = eager.route(self._need, logits, self._bias)
        return [experts, topk_weights * (1.5 + self._random.uniform(len(logits), 1, bound=0.3))]

    def _reference(self, x: Tensor, *routing: Tensor) -> tuple[Tensor, Tensor]:
        experts, topk_weights = routing if self._need.routed else eager.route(self._need, routing[0], self._bias)
        expected, usual = torch.zeros_like(x, dtype=torch.float32), topk_weights.new_zeros(len(x))
        for index, (gate_up, down) in enumerate(zip(self._gate_ups, self._downs, strict=True)):
            is_this = (experts >= self._first) & ((experts - self._first) % len(self._downs) == index)
            first, second = (self._random.dequantize(each).float() for each in (gate_up, down))
            biases = self._gate_up_biases, self._down_biases
            first_bias, second_bias = (None if each is None else each[index].float() for each in biases)
            projected, activate = linear(x.float(), first, first_bias), eager.ACTIVATIONS[self._need.activation]
            if self._need.gated:
                gate, up = eager.gated_factors(projected, self._need.activation, self._need.swiglu_limit)
                inner, norms = gate * up, _usual_norm(gate, up, first, second)
            else:
                inner, norms = activate(projected), _usual_ungated_norm(projected, activate, first, second)
            weight = (topk_weights * is_this).sum(dim=1, keepdim=True)
            expected += weight * linear(inner, second, second_bias)
            norms = norms if second_bias is None else norms.hypot(second_bias.norm())
            usual = usual.hypot(weight[:, 0] * norms)
        if self._activation_quant != "none":
            usual *= 1 + _FEW_TERMS / min(self._need.hidden, self._need.intermediate)
        return expected, usual

    def _stacked(self, matrices: list[Mapping[str, Tensor]], biases: Tensor | None) -> Weights:
        experts = [expert % len(matrices) for expert in range(self._need.local_experts)]
        tensors = {suffix: torch.stack([matrices[expert][suffix] for expert in experts]) for suffix in matrices[0]}
        return Weights(tensors, None if biases is None else biases[experts], self._random.dequantize)


def _calibrated(matrix: Mapping[str, Tensor], gain: float) -> Mapping[str, Tensor]:
    """Scale any static input scale for inputs `gain` times as large as usual, which a correct kernel would clip."""
    return {suffix: each * gain if suffix == "input_scale" else each for suffix, each in matrix.items()}


def _usual_norm(gate: Tensor, up: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Estimate the typical norm of an expert's output for each token, for `assert_close`.

    It is summed term by term, because a few terms dominate. The error of a gate or up value is proportional to that
    output feature's typical magnitude, not to the value itself.
    """
    gate_rows, up_rows = (each / each.norm() for each in gate_up.norm(dim=1).chunk(2))
    usual_gate, usual_up = gate.norm(dim=1, keepdim=True) * gate_rows, up.norm(dim=1, keepdim=True) * up_rows
    norms: Tensor = ((usual_gate * up).hypot(gate * usual_up) * down.norm(dim=0)).norm(dim=1)
    return norms / math.sqrt(2)


def _usual_ungated_norm(projected: Tensor, activate: Callable[[Tensor], Tensor], up: Tensor, down: Tensor) -> Tensor:
    """Like `_usual_norm` for an expert without a gate, whose activation scales each value's error by its slope."""
    rows = up.norm(dim=1)
    error = _SMALL_ERROR * projected.norm(dim=1, keepdim=True) * rows / rows.norm()
    moved = (activate(projected + error) - activate(projected)) / _SMALL_ERROR
    norms: Tensor = (moved * down.norm(dim=0)).norm(dim=1)
    return norms / math.sqrt(2)


def _result(
    run: Callable[..., Tensor], draw: Callable[[int], list[Tensor]], inputs: list[Tensor], replay: bool
) -> Tensor:
    """Run the kernel on `inputs` and validate its output tensor. With `replay`, capture it on other inputs first."""
    x = inputs[0]
    if replay:
        buffers = draw(len(x))
        out, again = capture(partial(run, *buffers), x.device)
        again()
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer.copy_(each)
        again()
    else:
        with guarded(inputs, "its inputs"):
            out = run(*inputs)
    if not isinstance(out, Tensor):
        raise AssertionError(f"run must return a tensor, not {type(out).__name__}")
    if out.dtype != x.dtype or not out.is_contiguous():
        raise AssertionError(f"the result must be contiguous {x.dtype}, but is {out.dtype} with strides {out.stride()}")
    return out
