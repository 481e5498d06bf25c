from dataclasses import replace

from core.api import AttentionBatch
from core.testing import AttentionCase


def run_without_tokens(kernel, make_cache):
    case = AttentionCase(kernel.need, kernel.context, make_cache, [(1, 1)])
    host, batch, out = case.host, case.batch, case.new_out()
    kernel.plan(replace(host, rows=host.rows[:0], lengths=host.lengths[:0], query_starts=host.query_starts[:1]))
    empty = AttentionBatch(batch.page_table, batch.rows[:0], batch.lengths[:0], batch.query_starts[:1])
    kernel.run(case.queries[:0], case.cache, *case.matrices, empty, out[:0])
    assert out.isnan().all()
