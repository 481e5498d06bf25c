"""Kernels run on the GPU if there is one, and in Triton's interpreter otherwise."""

import torch

from core.api import PAGED, AttentionNeed, BuildContext

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ARCHITECTURE = "sm{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else "sm90"
# The interpreter gets bfloat16 arithmetic wrong without a word.
HALF = "bfloat16" if ON_GPU else "float16"


def context(dtype, fused_ops=False, options=None):
    return BuildContext(
        device=DEVICE,
        dtype=getattr(torch, dtype),
        max_sequences=256,
        max_tokens=8192,
        context_length=8192,
        fused_ops=fused_ops,
        options=options or {},
    )


def attention_need(phase, dtype, kv_heads=2, group_size=2, head_dim=32, page_size=16, window=0, device=ARCHITECTURE):
    return AttentionNeed(
        device=device,
        dtype=dtype,
        phase=phase,
        kv_heads=kv_heads,
        group_size=group_size,
        head_dim=head_dim,
        scale=0.8 * head_dim**-0.5,  # Not the default, so that a kernel which assumes it fails.
        kv_dtype=dtype,
        kv_layout=PAGED,
        page_size=page_size,
        window=window,
    )
