"""Random linear and MoE layers in any weight format, with the answers that their dequantized weights give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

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
from core.kernel_checks.compare import assert_close, assert_close_in_blocks
from core.kernel_checks.graphs import capture
from core.kernel_checks.guards import guarded
from core.ops import eager

# Experts repeat with this period, so that making hundreds takes no longer than making a few.
_DISTINCT_EXPERTS = 7
_CLOSE_CALL = 1e-4
"""Routers may differ on a token whose choice of experts turns on so small a change in its logits."""
_FEW_TERMS = 48
"""Narrow experts do not average rounding out: in FP8, the worst of many tokens errs by 0.19 at 16 wide, 0.09 at 128."""
_FAR_OFF = 0.3
_LARGE_LOGIT = 128.0
_LARGE_ACTIVATION = 256
ACTIVATIONS = {"silu": silu}


class Codec(Protocol):
    """The part of a `WeightFormat` that a check needs."""

    @property
    def tensors(self) -> Sequence[TensorSpec]: ...

    @property
    def dequantize(self) -> str: ...

    @property
    def quantize(self) -> str | None: ...


class _Random:
    def __init__(self, context: BuildContext, codec: Codec, layer: int = 0) -> None:
        self._context = context
        self._codec = codec
        self._generator = torch.Generator(context.device).manual_seed(layer)
        self._gain = 0.75**layer  # So that two layers differ in their scales too.
        self.dequantize = resolve_name(codec.dequantize)

    def uniform(self, *shape: int, bound: float = 1.7) -> Tensor:
        return torch.empty(shape, device=self._context.device).uniform_(-bound, bound, generator=self._generator)

    def activations(self, *shape: int) -> Tensor:
        return self.uniform(*shape).to(self._context.dtype)

    def tokens(self, count: int, columns: int) -> Tensor:
        """Even noise would give all tokens, and all groups of columns, one scale: a mix-up of them would not show."""
        octaves = self.uniform(count, -(-columns // 128), bound=1.49).round() + self.uniform(count, 1).sign() / 2
        sizes = (octaves - 1.5).exp2().repeat_interleave(128, dim=1)[:, :columns]
        return (self.uniform(count, columns) * sizes).to(self._context.dtype)

    def routing_bias(self, experts: int) -> Tensor:
        """On a grid that bfloat16 holds: some routers round it, and would choose otherwise in a near tie."""
        return self.uniform(experts, bound=25).round() / 256

    def joined(self, rows: int, columns: int) -> Mapping[str, Tensor]:
        """Two matrices with scales of their own, one below the other, where the format allows that."""
        if not all(spec.block[0] and rows % (2 * spec.block[0]) == 0 for spec in self._codec.tensors):
            return self.matrix(rows, columns)
        first, second = (self.matrix(rows // 2, columns, gain) for gain in (1.4, 0.8))
        return {suffix: torch.cat([first[suffix], second[suffix]]) for suffix in first}

    def matrix(self, rows: int, columns: int, gain: float = 1.0) -> Mapping[str, Tensor]:
        if self._codec.quantize is None:
            return {spec.suffix: self._noise(spec, rows, columns) for spec in self._codec.tensors}
        matrix = self.uniform(rows, columns, bound=2 * gain * self._gain * columns**-0.5)
        # Stretches of unlike size give unlike scales, so that a kernel which mixes them up fails.
        for axis, stretch in [(0, 1), (0, 128), (1, 16), (1, 64), (1, 128)]:
            places = torch.arange(matrix.shape[axis], device=matrix.device)
            matrix.mul_((0.5 + 0.4 * ((places // stretch + 1) % 3)).unsqueeze(1 - axis))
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
    """One layer of random weights, prepared by a kernel. Each `layer` number gives other weights."""

    run: Callable[..., Tensor]
    _width: int
    _activation_quant: ActivationQuant

    @abstractmethod
    def inputs(self, tokens: int) -> list[Tensor]:
        """Draw new arguments for `run`."""

    @abstractmethod
    def large_inputs(self, tokens: int) -> list[Tensor]:
        """Draw arguments for `run` with values as large as a real model's outliers."""

    @abstractmethod
    def _reference(self, *inputs: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """The right result for the arguments of `run`, and each token's usual norm as `assert_close` takes it."""

    def check(self, tokens: int, replay: bool = False) -> None:
        self.check_on(self.inputs(tokens), replay)

    def check_on(self, inputs: list[Tensor], replay: bool = False) -> Tensor:
        """Run the kernel on these inputs, fail unless its result is close to the reference, and return the result."""
        result, shape = _result(self.run, self.inputs, inputs, replay), (len(inputs[0]), self._width)
        assert_close_in_blocks(result, shape, self._reference, inputs, self._activation_quant)
        return result

    def wrong_outputs(self, tokens: int) -> list[int]:
        """The places in a token's result that are far from the reference over this many tokens."""
        inputs = self.inputs(tokens)
        expected, _ = self._reference(*inputs)
        errors = (self.run(*inputs) - expected).norm(dim=0) / expected.norm(dim=0)
        places: list[int] = (~(errors <= _FAR_OFF)).nonzero().flatten().tolist()
        return places

    def checker_up_to(self, most: int) -> Callable[[int], None]:
        """Return a check of any number of tokens up to `most`. All its calls share one computation of the reference."""
        drawn = self.inputs(most)
        expected, usual = self._reference(*drawn)

        def check(tokens: int) -> None:
            last = slice(most - tokens, most)  # So that what an earlier call left in a buffer is not right by luck.
            result = _result(self.run, self.inputs, [each[last].clone() for each in drawn], replay=False)
            assert_close(result, expected[last], self._activation_quant, usual[last])

        return check


class LinearCase(MatrixCase):
    def __init__(
        self, kernel: LinearKernel[Any], codec: Codec, activation_quant: ActivationQuant = "none", layer: int = 0
    ) -> None:
        need, self._random = kernel.need, _Random(kernel.context, codec, layer)
        self._columns, self._width, self._activation_quant = need.columns, need.rows, activation_quant
        tensors = self._random.joined(need.rows, need.columns)
        bias = self._random.activations(need.rows) if need.bias else None
        self._matrix = self._random.dequantize(tensors).to(torch.float32, copy=True)
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._column_norms = self._matrix.norm(dim=0)
        self.weights = kernel.prepare(Weights(tensors, bias, self._random.dequantize))
        self.run = partial(kernel.run, self.weights)

    def inputs(self, tokens: int) -> list[Tensor]:
        return [self._random.tokens(tokens, self._columns)]

    def large_inputs(self, tokens: int) -> list[Tensor]:
        """A kernel that rounds activations gets the usual ones, since it may saturate at a calibrated scale."""
        return [each * (_LARGE_ACTIVATION if self._activation_quant == "none" else 1) for each in self.inputs(tokens)]

    def _reference(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return linear(x.float(), self._matrix, self._bias), (x.float() * self._column_norms).norm(dim=1)


class MoECase(MatrixCase):
    """Under expert parallelism, the kernel plays the last rank."""

    def __init__(
        self, kernel: MoEKernel[Any], codec: Codec, activation_quant: ActivationQuant = "none", layer: int = 0
    ) -> None:
        self._need = need = kernel.need
        self._width = need.hidden
        self._random, self._activation_quant = _Random(kernel.context, codec, layer), activation_quant
        distinct = range(min(need.local_experts, _DISTINCT_EXPERTS))
        self._gate_ups = [self._random.joined(2 * need.intermediate, need.hidden) for _ in distinct]
        self._downs = [self._random.matrix(need.hidden, need.intermediate) for _ in distinct]
        self._bias = self._random.routing_bias(need.experts) if need.routing == "sigmoid_biased" else None
        self._first = need.experts - need.local_experts
        weights = ExpertWeights(self._stacked(self._gate_ups), self._stacked(self._downs), self._first, self._bias)
        self.weights = kernel.prepare(weights)
        self.run = partial(kernel.run, self.weights)

    def inputs(self, tokens: int) -> list[Tensor]:
        return self._with_logits(self._random.uniform(tokens, self._need.experts))

    def large_inputs(self, tokens: int) -> list[Tensor]:
        """Router logits whose exponentials overflow or vanish, but among which the choice of experts is still clear."""
        need, places = self._need, self._random.uniform(tokens, self._need.experts).argsort(dim=1)
        if need.routing != "sigmoid_biased":
            signs = 1 - 2 * (torch.arange(tokens, device=places.device)[:, None] % 2)
            return self._with_logits(places * (4 / need.experts) + signs * _LARGE_LOGIT)
        # Saturated sigmoids tie, so a token has only one at each end. A lone choice must keep a weight to scale.
        logits = self._random.uniform(tokens, need.experts).masked_fill(places == 0, _LARGE_LOGIT)
        return self._with_logits(logits.masked_fill(places == 1, -_LARGE_LOGIT) if need.top_k > 1 else logits)

    def _with_logits(self, logits: Tensor) -> list[Tensor]:
        tokens, nudge = len(logits), self._random.uniform(*logits.shape, bound=_CLOSE_CALL)
        above, below = (eager.route(self._need, logits + each, self._bias)[0].sort().values for each in (nudge, -nudge))
        if (clear := (above == below).all(dim=1)).any():
            logits[~clear] = logits[clear][0]
        return [self._random.tokens(tokens, self._need.hidden), logits]

    def _reference(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts, shares = eager.route(self._need, logits, self._bias)
        expected, usual = torch.zeros_like(x, dtype=torch.float32), shares.new_zeros(len(x))
        for index, (gate_up, down) in enumerate(zip(self._gate_ups, self._downs, strict=True)):
            is_this = (experts >= self._first) & ((experts - self._first) % len(self._downs) == index)
            first, second = (self._random.dequantize(each).float() for each in (gate_up, down))
            gate, up = linear(x.float(), first).chunk(2, dim=-1)
            share, gate = (shares * is_this).sum(dim=1, keepdim=True), ACTIVATIONS[self._need.activation](gate)
            expected += share * linear(gate * up, second)
            usual = usual.hypot(share[:, 0] * _usual_norm(gate, up, first, second))
        if self._activation_quant != "none":
            usual *= 1 + _FEW_TERMS / min(self._need.hidden, self._need.intermediate)
        return expected, usual

    def _stacked(self, matrices: list[Mapping[str, Tensor]]) -> Weights:
        experts = [matrices[expert % len(matrices)] for expert in range(self._need.local_experts)]
        tensors = {suffix: torch.stack([expert[suffix] for expert in experts]) for suffix in matrices[0]}
        return Weights(tensors, None, self._random.dequantize)


def _usual_norm(gate: Tensor, up: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Term by term, since a few outweigh the rest. A factor errs by a part of its row's usual value, not of its own."""
    gate_rows, up_rows = (each / each.norm() for each in gate_up.norm(dim=1).chunk(2))
    usual_gate, usual_up = gate.norm(dim=1, keepdim=True) * gate_rows, up.norm(dim=1, keepdim=True) * up_rows
    norms: Tensor = ((usual_gate * up).hypot(gate * usual_up) * down.norm(dim=0)).norm(dim=1)
    return norms / math.sqrt(2)


def _result(
    run: Callable[..., Tensor], draw: Callable[[int], list[Tensor]], inputs: list[Tensor], replay: bool
) -> Tensor:
    """With `replay`, the call is captured on other values."""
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
