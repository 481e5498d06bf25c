"""DeepSeek-V4's attention block: the projections around core's compressed attention."""

import torch
from torch import Tensor

from core.api import CompressedTransform, Compressor
from core.api.models import Batch, Builder
from core_deepseek_v4.shape import LayerKind, Shape


class SelfAttention:
    """Attention to a sliding window and to compressed entries. It returns this rank's partial sum."""

    def __init__(self, name: str, shape: Shape, kind: LayerKind, cos_sin: Tensor, builder: Builder) -> None:
        def compressor(module: str) -> Compressor:
            bias, norm_weight = (builder.tensor(f"{name}.{module}.{suffix}") for suffix in ("ape", "norm.weight"))
            return Compressor(bias=bias, norm_weight=norm_weight, norm_eps=shape.norm_eps)

        self.shape = shape
        self.down = builder.linear(f"{name}.down")
        self.query_norm = builder.norm(f"{name}.q_norm", shape.norm_eps)
        self.query_up = builder.linear(f"{name}.wq_b")
        self.compressors = builder.linear(f"{name}.compressors") if kind.compress_ratio else None
        self.index_queries = builder.linear(f"{name}.indexer.wq_b") if kind.indexed else None
        transform = CompressedTransform(
            cos_sin=cos_sin,
            norm_weight=builder.tensor(f"{name}.kv_norm.weight"),
            norm_eps=shape.norm_eps,
            sinks=builder.tensor(f"{name}.attn_sink"),
            compressor=compressor("compressor") if kind.compress_ratio else None,
            index_compressor=compressor("indexer.compressor") if kind.indexed else None,
        )
        self.attend = builder.compressed_attention(name, transform)
        self.output_blocks = builder.expanded(f"{name}.wo_a").unflatten(0, (-1, shape.output_rank))
        self.output = builder.linear(f"{name}.wo_b")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shape = self.shape
        low_rank, kv = self.down(x).split_with_sizes([shape.query_rank, shape.head_dim], dim=1)
        low_rank = self.query_norm(low_rank)
        compressor_inputs = self.compressors(x) if self.compressors else None
        index_queries = index_weights = None
        if self.index_queries and compressor_inputs is not None:
            compressor_inputs, index_weights = compressor_inputs.tensor_split([-shape.index_heads], dim=1)
            index_queries = self.index_queries(low_rank)
        attended = self.attend(self.query_up(low_rank), kv, compressor_inputs, index_queries, index_weights, batch)
        return self.output(_block_diagonal(attended, self.output_blocks))


def _block_diagonal(x: Tensor, blocks: Tensor) -> Tensor:
    """Apply each of `blocks`, `[groups, output features, input features]`, to its own slice of the features of `x`."""
    groups, outputs, inputs = blocks.shape
    out = x.new_empty((len(x), groups, outputs))
    # cuBLAS reads and writes these strided views as they are.
    torch.bmm(x.view(len(x), groups, inputs).transpose(0, 1), blocks.transpose(1, 2), out=out.transpose(0, 1))
    return out.flatten(1)
