"""The weight format and the KV layout that need no other plugin."""

from core.api import PAGED, UNQUANTIZED, AttentionNeed, KVLayout, TensorSpec, WeightFormat, dtype_bytes, hookimpl


def _paged_bytes(need: AttentionNeed) -> int:
    return 2 * need.kv_heads * need.head_dim * dtype_bytes(need.dtype)


@hookimpl
def core_quant_methods() -> list[WeightFormat]:
    return [
        WeightFormat(
            name=UNQUANTIZED,
            match=lambda quantization, module: False,  # It is what remains when no format makes a claim.
            tensors=[TensorSpec("weight")],
            dequantize=f"{__name__}.unquantized:dequantize",
        )
    ]


@hookimpl
def core_attention_backends() -> list[KVLayout]:
    return [KVLayout(name=PAGED, bytes_per_token=_paged_bytes, factory=f"{__name__}.paged:PagedCache")]
