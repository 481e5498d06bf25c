"""Triton kernels for hyper-connections. `eager.merge` and `eager.connect` define what they compute.

A hyper-connection is two kernels. The first merges a block's output into the streams, and projects what it has just
written. It splits the hidden size among its programs, so that many SMs read the projection even for one token, and
leaves partial sums. The second adds those up, and then collapses the streams and balances the next mixing side by side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.api.kernels.launch import await_inputs, ceil_div, launches_early, prefetch
from core_deepseek_v4.ops.eager import Mixer

_SUMS = tl.constexpr(32)
"""The partial sums of a token and split: one for each mix, zeros, and last the sum of the streams' squares."""
_BLOCK_HIDDEN = 64
_FEW_TOKENS = 512
"""Above this, the tokens alone fill the GPU, so a program takes more of them, and more of the hidden size."""
_FLOATS_IN_A_LINE = tl.constexpr(32)


@triton.jit
def _merge(
    update_ptrs: tl.tensor,
    stream_ptrs: tl.tensor,
    mixing_ptrs: tl.tensor,
    real: tl.tensor,
    inside: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Merge a tile of `[tokens, features]` into every stream. `real` masks its tokens, and `inside` its values."""
    update = tl.load(update_ptrs, inside).to(tl.float32)
    old: tl.tuple = ()
    for source in tl.static_range(STREAMS):
        old += (tl.load(stream_ptrs + source * HIDDEN, inside),)
    tl.debug_barrier()  # No thread may overwrite a stream that another has yet to read.
    for target in tl.static_range(STREAMS):
        if mixing_ptrs is None:
            new = update + old[target]
        else:
            new = tl.load(mixing_ptrs + target, real) * update
            for source in tl.static_range(STREAMS):
                new += tl.load(mixing_ptrs + (1 + source) * STREAMS + target, real) * old[source]
        tl.store(stream_ptrs + target * HIDDEN, new, inside)


@triton.jit(do_not_specialize=["token_count"])
def _merge_and_project(
    update_ptr: tl.tensor,
    streams_ptr: tl.tensor,
    mixing_ptr: tl.tensor,
    projection_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    token_count: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    MIXES: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    first, real = tl.program_id(0) * STEPS * BLOCK_HIDDEN, tokens < token_count
    token_ptrs = streams_ptr + tokens * (STREAMS * HIDDEN)
    if projection_ptr is not None and STEPS == 1:
        lines = first + tl.arange(0, BLOCK_HIDDEN // _FLOATS_IN_A_LINE)[:, None] * _FLOATS_IN_A_LINE
        rows = tl.minimum(tl.arange(0, _SUMS * STREAMS), MIXES * STREAMS - 1)[None, :]
        prefetch(projection_ptr + rows * HIDDEN + tl.minimum(lines, HIDDEN - 1))
    await_inputs(BRIEF=True)

    if update_ptr is not None:
        mixing_ptrs = None if mixing_ptr is None else mixing_ptr + tokens * ((1 + STREAMS) * STREAMS)
        for step in range(STEPS):
            own = first + step * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)[None, :]
            update_ptrs = update_ptr + tokens * HIDDEN + own
            _merge(update_ptrs, token_ptrs + own, mixing_ptrs, real, real & (own < HIDDEN), STREAMS, HIDDEN)
        # The streams are read back from the cache. Given the registers, the compiler would merge in the dot's layout.
        tl.debug_barrier()

    if projection_ptr is not None:
        mixes, joined = tl.arange(0, _SUMS)[None, :], tl.arange(0, STREAMS * BLOCK_HIDDEN)
        projected, squares = tl.zeros([BLOCK_TOKENS, _SUMS], tl.float32), tl.zeros([BLOCK_TOKENS], tl.float32)
        for step in range(STEPS):
            features = first + step * BLOCK_HIDDEN + joined % BLOCK_HIDDEN
            offsets, inside = joined // BLOCK_HIDDEN * HIDDEN + features, features < HIDDEN
            x = tl.load(token_ptrs + offsets[None, :], real & inside[None, :], other=0.0).to(tl.float32)
            weight_ptrs = projection_ptr + mixes * (STREAMS * HIDDEN) + offsets[:, None]
            weights = tl.load(weight_ptrs, (mixes < MIXES) & inside[:, None], other=0.0)
            projected = tl.dot(x, weights, projected, input_precision=PRECISION)
            squares += tl.sum(x * x, 1)
        sums = tl.where(mixes == _SUMS - 1, squares[:, None], projected)
        tl.store(sums_ptr + (tokens * tl.num_programs(0) + tl.program_id(0)) * _SUMS + mixes, sums, real)


@triton.jit
def _collapse(
    streams_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    base_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    mixing_ptr: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    SINKHORN_STEPS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """A token's first program writes the block's input. Its second, if `mixing_ptr` is given, writes the mixing."""
    token, own, every = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS), tl.arange(0, _SUMS)
    features = tl.arange(0, BLOCK_HIDDEN)
    inside = features < HIDDEN
    # A mixer that only collapses has `pre` alone: one scale, and a base for each stream.
    MIXES: tl.constexpr = STREAMS if mixing_ptr is None else (2 + STREAMS) * STREAMS
    base = tl.load(base_ptr + every, every < MIXES, other=0.0)
    scale = tl.load(scale_ptr + tl.minimum(every // STREAMS, 2), every < MIXES, other=0.0)
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + features, inside, other=0.0)
    await_inputs(BRIEF=True)

    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    totals = tl.sum(
        tl.load(sums_ptr + (token * SPLITS + splits) * _SUMS + every[None, :], splits < SPLITS, other=0.0), 0
    )
    inverse_rms = tl.rsqrt(tl.sum(tl.where(every == _SUMS - 1, totals, 0.0)) / (STREAMS * HIDDEN) + norm_eps)
    mixes = totals * inverse_rms * scale + base
    if tl.program_id(1) == 0:
        collapsed = tl.zeros([BLOCK_HIDDEN], tl.float32)
        for stream in tl.static_range(STREAMS):
            values = tl.load(streams_ptr + (token * STREAMS + stream) * HIDDEN + features, inside, other=0.0)
            collapsed += (tl.sigmoid(tl.sum(tl.where(every == stream, mixes, 0.0))) + eps) * values
        if norm_weight_ptr is not None:
            collapsed *= tl.rsqrt(tl.sum(collapsed * collapsed) / HIDDEN + norm_eps) * norm_weight
        tl.store(out_ptr + token * HIDDEN + features, collapsed, inside)
    elif mixing_ptr is not None:
        # Row 0 of the mixing is `post`, and the rest are `comb`, so it has the mixes after `pre`, in their order.
        mixing_ptrs = mixing_ptr + token * ((1 + STREAMS) * STREAMS)
        tl.store(mixing_ptrs + every - STREAMS, 2 * tl.sigmoid(mixes), every // STREAMS == 1)
        square = own[:, None] * STREAMS + own[None, :]
        logits = tl.sum(
            tl.where(every[None, None, :] == 2 * STREAMS + square[:, :, None], mixes[None, None, :], 0.0), 2
        )
        matrix = tl.exp(logits - tl.max(logits, 1)[:, None])
        matrix = matrix / tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
        for _ in range(SINKHORN_STEPS - 1):
            matrix /= tl.sum(matrix, 1)[:, None] + eps
            matrix /= tl.sum(matrix, 0)[None, :] + eps
        tl.store(mixing_ptrs + STREAMS + square, matrix)


def _merged(update: Tensor | None, streams: Tensor, mixing: Tensor | None, projection: Tensor | None) -> Tensor | None:
    """Launch the first kernel. With a projection, return its partial sums as `[tokens, splits, _SUMS]`."""
    tokens, count, hidden = streams.shape
    block_tokens, steps = (16, 1) if tokens <= _FEW_TOKENS else (32, 4)
    splits = ceil_div(hidden, steps * _BLOCK_HIDDEN)
    sums = None if projection is None else projection.new_empty((tokens, splits, _SUMS.value))
    _merge_and_project[splits, ceil_div(tokens, block_tokens)](
        update,
        streams,
        mixing,
        projection,
        sums,
        tokens,
        STREAMS=count,
        HIDDEN=hidden,
        MIXES=0 if projection is None else len(projection),
        # TF32 holds 16-bit streams exactly, and the projection to more digits than they have.
        PRECISION="ieee" if streams.dtype == torch.float32 else "tf32",
        BLOCK_TOKENS=block_tokens,
        BLOCK_HIDDEN=_BLOCK_HIDDEN,
        STEPS=steps,
        num_warps=block_tokens // 4,
        num_stages=1,
        maxnreg=128,  # So that an SM holds two programs of eight warps.
        launch_pdl=launches_early(),
    )
    return sums


def merge(update: Tensor, streams: Tensor, mixing: Tensor | None) -> None:
    _merged(update, streams, mixing, None)


def connect(
    update: Tensor | None, streams: Tensor, mixing: Tensor | None, next_mixing: Tensor | None, mixer: Mixer
) -> Tensor:
    tokens, count, hidden = streams.shape
    sums = _merged(update, streams, mixing, mixer.projection)
    assert sums is not None
    next_mixing = None if mixer.only_collapses else next_mixing
    out = streams.new_empty((tokens, hidden))
    _collapse[tokens, 1 if next_mixing is None else 2](
        streams,
        sums,
        mixer.base,
        mixer.scale,
        mixer.norm_weight,
        out,
        next_mixing,
        mixer.norm_eps,
        mixer.eps,
        STREAMS=count,
        HIDDEN=hidden,
        SPLITS=sums.shape[1],
        SINKHORN_STEPS=mixer.sinkhorn_steps,
        BLOCK_HIDDEN=triton.next_power_of_2(hidden),
        BLOCK_SPLITS=triton.next_power_of_2(sums.shape[1]),
        num_warps=8,
        launch_pdl=launches_early(),
    )
    return out
