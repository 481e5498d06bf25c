"""`core.models.gemma.streams` as three Triton kernels. Each program handles one token, with all its streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.api.kernels.launch import await_inputs, launches_early
from core.models.gemma.streams import Streams


@triton.jit
def _row(pointer: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(pointer + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store_row(pointer: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[0])
    tl.store(pointer + columns, x, columns < WIDTH)


@triton.jit
def _normed(x: tl.tensor, norm_ptr: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * _row(norm_ptr, WIDTH, x.shape[0])


@triton.jit
def _route(
    x: tl.tensor, router_ptr: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    rows, columns = tl.arange(0, LANES)[:, None], tl.arange(0, x.shape[0])[None, :]
    router = tl.load(router_ptr + rows * WIDTH + columns, (rows < COUNT) & (columns < WIDTH), other=0.0)
    return 2 * tl.sigmoid(2 * tl.sum(router.to(tl.float32) * x[None, :], 1) / WIDTH) - 1  # tanh


@triton.jit
def _predict(
    streams_ptr: tl.tensor,
    predictions_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    router_norm_ptr: tl.tensor,
    router_ptr: tl.tensor,
    prediction_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    token = tl.program_id(0).to(tl.int64)
    streams_ptr += token * COUNT * WIDTH
    route = _route(
        _normed(_row(streams_ptr, WIDTH, BLOCK), router_norm_ptr, eps, WIDTH), router_ptr, COUNT, WIDTH, LANES
    )
    for i in tl.static_range(COUNT):
        predicted = _row(streams_ptr + i * WIDTH, WIDTH, BLOCK)
        for j in tl.static_range(COUNT):
            coefficient = tl.sum(_row(prediction_ptr + (i * COUNT + j) * COUNT, COUNT, LANES) * route)
            predicted += coefficient * _row(streams_ptr + j * WIDTH, WIDTH, BLOCK)
        _store_row(predictions_ptr + (token * COUNT + i) * WIDTH, predicted, WIDTH)
        if i == 0:
            _store_row(normed_ptr + token * WIDTH, _normed(predicted, norm_ptr, eps, WIDTH), WIDTH)


@triton.jit
def _merge(
    predictions_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    laurel_ptr: tl.tensor,
    attended_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    laurel_norm_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    x = _row(predictions_ptr + start * COUNT, WIDTH, BLOCK) + _row(attended_ptr + start, WIDTH, BLOCK)
    x += _row(normed_ptr + start, WIDTH, BLOCK)
    x += _normed(_row(laurel_ptr + start, WIDTH, BLOCK), laurel_norm_ptr, eps, WIDTH)
    x *= 0.7071067811865476
    _store_row(x_ptr + start, x, WIDTH)
    _store_row(out_ptr + start, _normed(x, norm_ptr, eps, WIDTH), WIDTH)


@triton.jit
def _correct(
    predictions_ptr: tl.tensor,
    x_ptr: tl.tensor,
    update_ptr: tl.tensor,
    out_ptr: tl.tensor,
    router_norm_ptr: tl.tensor,
    router_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    predictions_ptr += start * COUNT
    computed = _row(x_ptr + start, WIDTH, BLOCK) + _row(update_ptr + start, WIDTH, BLOCK)
    route = _route(_normed(computed, router_norm_ptr, eps, WIDTH), router_ptr, COUNT, WIDTH, LANES)
    error = computed - _row(predictions_ptr, WIDTH, BLOCK)
    for i in tl.static_range(COUNT):
        coefficient = 1 + tl.sum(_row(correction_ptr + i * COUNT, COUNT, LANES) * route)
        corrected = _row(predictions_ptr + i * WIDTH, WIDTH, BLOCK) + coefficient * error
        tl.debug_barrier()  # In a narrow row, several warps read what one of them is about to overwrite.
        _store_row(predictions_ptr + i * WIDTH, corrected, WIDTH)
        if i == 0:
            _store_row(out_ptr + start, corrected * _row(scale_ptr, WIDTH, BLOCK), WIDTH)


class FusedStreams(Streams):
    """`Streams`, with one Triton kernel for each method."""

    def predict(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        predictions, normed = torch.empty_like(streams), streams.new_empty((len(streams), streams.shape[2]))
        weights = self.router_norm, self.router, self.prediction, self.attention_norm
        _predict[(len(streams),)](streams, predictions, normed, *weights, self.eps, LANES=self._lanes, **self._shape)
        return predictions, normed

    def merge(self, predictions: Tensor, normed: Tensor, laurel: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        x, out = torch.empty_like(normed), torch.empty_like(normed)
        norms = self.laurel_norm, self.mlp_norm
        _merge[(len(x),)](predictions, normed, laurel, attended, x, out, *norms, self.eps, **self._shape)
        return x, out

    def correct(self, predictions: Tensor, x: Tensor, update: Tensor) -> Tensor:
        out, weights = torch.empty_like(x), (self.router_norm, self.router, self.correction, self.output_scale)
        _correct[(len(x),)](predictions, x, update, out, *weights, self.eps, LANES=self._lanes, **self._shape)
        return out

    @property
    def _lanes(self) -> int:
        return int(triton.next_power_of_2(len(self.router)))

    @property
    def _shape(self) -> dict[str, int]:
        count, width = self.router.shape
        block = triton.next_power_of_2(width)
        return {"COUNT": count, "WIDTH": width, "BLOCK": block, "num_warps": 8, "launch_pdl": launches_early()}
