"""The candidates that the `triton` backends list for `core tune`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import pytest
from msgspec import structs

from core.api import FP8_BLOCK, UNQUANTIZED, LinearNeed
from core.backends.triton import gemm
from core.engine.tuned import TunedChoices
from core.planning.tuning import read_table
from core.testing import LinearCase, MoECase
from core.testing.interpreter import mended_interpreter
from tests.support.kernels import FORMATS, context, linear_need, moe_need, offer_for

(LINEAR,), (MOE,) = gemm.core_quant_methods(), gemm.core_moe_runners()


def build(need, choose):
    backend = LINEAR if isinstance(need, LinearNeed) else MOE
    kernel = resolve_name(backend.factory)(need, replace(context(need.dtype), choose=choose))
    return kernel, offer_for(backend, need).activation_quant


@pytest.mark.parametrize(
    ("need", "tokens"),
    [
        (linear_need(FP8_BLOCK, 136, 512), 1),
        (linear_need(UNQUANTIZED, 72, 272, bias=True), 19),
        (moe_need(FP8_BLOCK, hidden=128, experts=2, top_k=1), 1),
    ],
    ids=["fp8", "unquantized", "experts"],
)
@mended_interpreter()
def test_every_candidate_is_right(need, tokens):
    taken = []

    def take(index, shape, size, candidates):
        listed = list(dict.fromkeys(candidates))
        if size // 2 < tokens <= size:
            taken.append(listed[index:])
        return listed[index % len(listed)]

    for index in range(99):
        taken.clear()
        kernel, activation_quant = build(need, partial(take, index))
        if not any(taken):
            break
        kind = LinearCase if isinstance(need, LinearNeed) else MoECase
        kind(kernel, FORMATS[need.weight_format], activation_quant).check(tokens)
    assert 5 < index < 24


def test_a_table_of_schema_1_still_names_candidates(monkeypatch, caplog):
    monkeypatch.setattr("core.backends.triton.gemm.layers.multiprocessors", lambda _: 132)
    table = read_table(str(Path(__file__).with_name("tuning_table_schema_1.json")))
    edited = structs.replace(table.choices[0], knobs={"rows": 3, "columns": 8, "warps": 1})
    tuned, hopper = TunedChoices(table.choices), {"device": "sm90", "dtype": "bfloat16"}
    linear = linear_need(FP8_BLOCK, 2112, 7168, **hopper)
    build(linear, partial(tuned.choose, "quant:triton"))
    build(
        moe_need(FP8_BLOCK, hidden=7168, intermediate=256, experts=256, top_k=8, **hopper),
        partial(tuned.choose, "moe:triton"),
    )
    assert tuned.taken == {each.key for each in table.choices} and not caplog.text

    build(linear, partial((stale := TunedChoices([edited])).choose, "quant:triton"))
    assert not stale.taken and "no such candidate" in caplog.text
