# mypy: ignore-errors
from core.testing import AttentionCase, check_attention
from core.testing.kernels.building import GPU_TOKEN_COUNTS


def run_without_tokens(kernel, make_cache):
    AttentionCase(kernel.need, kernel.context, make_cache, [(1, 1)]).check_without_tokens(kernel)


def check_every_size(kernel, make_cache, replay=False):
    """Each count is of the queries in a prefill, and of the cached tokens in a decode."""
    for tokens in GPU_TOKEN_COUNTS:
        if not tokens:
            run_without_tokens(kernel, make_cache)
        elif kernel.need.phase == "prefill":
            check_attention(kernel, make_cache, [(tokens, tokens)], replay=replay)
            check_attention(kernel, make_cache, [(tokens, tokens + 300), (17, 17)], replay=replay)
        else:
            check_attention(kernel, make_cache, [(1, tokens)], replay=replay)
            check_attention(kernel, make_cache, [(1, 77), (1, tokens)], replay=replay)
