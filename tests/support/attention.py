from dataclasses import replace

from core.api import AttentionBatch
from core.testing import AttentionCase, check_attention
from tests.support.kernels import GPU_TOKEN_COUNTS


def run_without_tokens(kernel, make_cache):
    case = AttentionCase(kernel.need, kernel.context, make_cache, [(1, 1)])
    host, batch, out = case.host, case.batch, case.new_out()
    kernel.plan(replace(host, rows=host.rows[:0], lengths=host.lengths[:0], query_starts=host.query_starts[:1]))
    empty = AttentionBatch(batch.page_table, batch.rows[:0], batch.lengths[:0], batch.query_starts[:1])
    kernel.run(case.queries[:0], case.cache, *case.matrices, empty, out[:0])
    assert out.isnan().all()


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
