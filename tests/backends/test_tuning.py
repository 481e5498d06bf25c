"""The candidates that the `triton` backends list for `core tune`."""

import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import pytest
from msgspec import structs

from core.api import FP8_BLOCK, UNQUANTIZED, LinearNeed
from core.backends.triton import gemm
from core.backends.triton.gemm.summed_matvec import SummedStrip
from core.engine.worker.startup.tuned import TunedChoices
from core.planning.inputs.tuning import read_table
from core.testing import LinearCase, MoECase
from core.testing.interpreter import mended_interpreter
from core.testing.kernels import context, linear_need, moe_need, offer_for
from tests.support.formats import FORMATS

(LINEAR,), (MOE,) = gemm.core_quant_methods(), gemm.core_moe_runners()


def build(need, choose, **limits):
    backend = LINEAR if isinstance(need, LinearNeed) else MOE
    kernel = resolve_name(backend.factory)(need, replace(context(need.dtype), choose=choose, **limits))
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


def summing_layer(need):
    """Return a MoE layer whose down GEMV, at one token, also sums the experts."""

    def summed_first(shape, tokens, candidates):
        return max(candidates, key=lambda each: isinstance(each, SummedStrip))

    kernel, activation_quant = build(need, summed_first)
    assert kernel._by_size[0].down_sums
    return MoECase(kernel, FORMATS[need.weight_format], activation_quant)


@pytest.mark.parametrize(
    "need",
    [
        moe_need(UNQUANTIZED, hidden=16, intermediate=144, experts=8, top_k=3, ep_size=2, bias=True),
        moe_need(FP8_BLOCK, hidden=144, intermediate=384, experts=3, top_k=2),
        moe_need("fp8_channel", hidden=16, intermediate=32, experts=3, top_k=2),
    ],
    ids=lambda need: need.weight_format,
)
@mended_interpreter()
def test_the_down_gemv_that_sums_a_tokens_experts(need):
    summing_layer(need).check(1)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format", [UNQUANTIZED, FP8_BLOCK])
def test_the_summing_gemv_on_real_experts(weight_format):
    layer = summing_layer(moe_need(weight_format, hidden=2048, intermediate=768, experts=128, top_k=8))
    for tokens in (1, 3):
        layer.check(tokens, replay=True)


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


def first_choices(shape, monkeypatch, device="sm90"):
    """Return the knobs that a kernel chooses without a user's table, by token count. `shape` is a table's key."""
    monkeypatch.setattr("core.backends.triton.gemm.layers.multiprocessors", lambda _: 132)
    weight_format, dtype = shape.split()[:2]
    rows, columns, *counts = map(int, re.findall(r"\d+", shape.partition(dtype)[2]))
    need = linear_need(weight_format, rows, columns, device=device, dtype=dtype)
    if counts:
        hidden, intermediate = (columns, rows // 2) if shape.endswith("gated") else (rows, columns)
        sizes = {"hidden": hidden, "intermediate": intermediate, "experts": counts[0], "top_k": counts[1]}
        need = moe_need(weight_format, device=device, dtype=dtype, **sizes)
    taken = {}

    def take(own_shape, tokens, candidates):
        first = next(iter(candidates))
        taken.update({tokens: asdict(first)} if own_shape == shape else {})
        return first

    build(need, take, max_tokens=8192 + 256)
    return taken


def test_every_shipped_choice_is_taken_on_its_own_architecture_alone(monkeypatch):
    table = read_table(str(Path(gemm.__file__).with_name("sm90.json")))
    assert table.architecture == "sm90" and table.choices
    for each in table.choices:
        own = first_choices(each.shape, monkeypatch)
        assert own[each.tokens] == each.knobs != first_choices(each.shape, monkeypatch, device="sm100")[each.tokens]
        assert own[16384] == own[8192] or each.tokens != 8192
