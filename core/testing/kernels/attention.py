"""Checks of a GQA or MLA kernel at the token counts where kernels tend to break."""

from core.kernel_checks import AttentionCase, check_attention
from core.kernel_checks.attention.dense import Kernel
from core.kernel_checks.attention.paged import MakeCache
from core.testing.kernels.building import GPU_TOKEN_COUNTS


def run_without_tokens(kernel: Kernel, make_cache: MakeCache) -> None:
    """Check that an attention kernel accepts an empty batch, as an idle DP-attention rank gives it."""
    AttentionCase(kernel.need, kernel.context, make_cache, [(1, 1)]).check_without_tokens(kernel)


def check_every_size(kernel: Kernel, make_cache: MakeCache, replay: bool = False) -> None:
    """Check an attention kernel at each of `GPU_TOKEN_COUNTS`. With `replay`, it runs in a CUDA graph.

    A count is the number of queries in a prefill, and the number of cached tokens in a decode.
    """
    for tokens in GPU_TOKEN_COUNTS:
        if not tokens:
            run_without_tokens(kernel, make_cache)
        elif kernel.need.phase == "prefill":
            check_attention(kernel, make_cache, [(tokens, tokens)], replay=replay)
            check_attention(kernel, make_cache, [(tokens, tokens + 300), (17, 17)], replay=replay)
        else:
            check_attention(kernel, make_cache, [(1, tokens)], replay=replay)
            check_attention(kernel, make_cache, [(1, 77), (1, tokens)], replay=replay)
