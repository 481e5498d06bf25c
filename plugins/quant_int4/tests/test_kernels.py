"""The Triton linear and MoE kernels, against a float32 formula on the dequantized weights."""

from dataclasses import replace
from pkgutil import resolve_name

import pytest

import core_quant_int4
from core.api import LinearNeed
from core.testing import LinearCase, MoECase
from core.testing.kernels import assert_compiles, context, linear_need, make_kernel, moe_need
from core_quant_int4.tiles import Expanded, Strip, Tile

LINEAR, *_formats = core_quant_int4.core_quant_methods()
(MOE,) = core_quant_int4.core_moe_runners()
FORMATS = {each.name: each for each in _formats}


def case_for(need):
    kind, backend = (LinearCase, LINEAR) if isinstance(need, LinearNeed) else (MoECase, MOE)
    return kind(make_kernel(backend, need), FORMATS[need.weight_format])


@pytest.mark.parametrize("weight_format", FORMATS)
def test_every_format_with_a_partial_tile_and_step(weight_format):
    case_for(linear_need(weight_format, 40, 160, bias=True)).check(3)


@pytest.mark.parametrize(("field", "columns", "tokens"), [("splits", 1024, 17), ("band", 32, 1031)])
def test_every_way_to_partition_the_work(field, columns, tokens):
    kernel = make_kernel(LINEAR, linear_need("gptq_g32_act_order", 72, columns))
    assert getattr(kernel._by_size[(tokens - 1).bit_length()].tile, field) > 1
    case = LinearCase(kernel, FORMATS["gptq_g32_act_order"])
    for count in (0, tokens, tokens):
        case.check(count)


@pytest.mark.parametrize("weight_format", ["awq_g128", "gptq_g32_act_order", "compressed_g32"])
def test_experts_of_one_rank_among_two(weight_format):
    case = case_for(moe_need(weight_format, hidden=160, intermediate=64, experts=4, ep_size=2))
    for tokens in (0, 1, 37):
        case.check(tokens)


def tuned_case(need, wanted, index=0):
    """Return a layer whose kernel takes a candidate of the type `wanted`, wherever there is one."""

    def choose(shape, tokens, candidates):
        listed = list(candidates)
        fitting = [each for each in listed if isinstance(each, wanted)] or listed[:1]
        return fitting[index % len(fitting)]

    kind, backend = (LinearCase, LINEAR) if isinstance(need, LinearNeed) else (MoECase, MOE)
    kernel = resolve_name(backend.factory)(need, replace(context(need.dtype), choose=choose))
    return kind(kernel, FORMATS[need.weight_format])


@pytest.mark.parametrize(("weight_format", "columns"), [("awq_g128", 1152), ("gptq_g64", 192), ("compressed_g32", 160)])
def test_the_gemv_and_the_expanded_matrix(weight_format, columns):
    need = linear_need(weight_format, 8, columns, bias=True)
    tuned_case(need, Strip).check(2)
    tuned_case(need, Expanded).check(129)


@pytest.mark.parametrize("size", [2.0**-12, 2.0**9])
def test_the_gemv_scales_small_and_large_inputs_into_float16s_range(size):
    case = tuned_case(linear_need("awq_g128", 16, 256), Strip)
    case.check_on([each * size for each in case.inputs(1)])


def test_the_gemv_on_experts_of_one_rank_among_two():
    tuned_case(moe_need("awq_g32", hidden=32, intermediate=32, experts=4, ep_size=2), Strip, index=-1).check(1)


@pytest.mark.gpu
@pytest.mark.parametrize(("wanted", "tokens"), [(Tile, 17), (Strip, 1), (Expanded, 1031)])
def test_every_candidate_on_real_layers(wanted, tokens):
    experts = moe_need("compressed_g32", hidden=2048, intermediate=768, experts=16)
    for need in (linear_need("awq_g128", 4096, 12288, bias=True), experts):
        for index in range({Tile: 6, Strip: 3, Expanded: 1}[wanted]):
            tuned_case(need, wanted, index).check(tokens, replay=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "need",
    [
        linear_need("awq_g128", 6144, 4096, bias=True),
        linear_need("awq_g128", 24576, 4096),
        linear_need("gptq_g32_act_order", 2056, 7200, dtype="float16"),
        moe_need("gptq_g128", hidden=2048, intermediate=768, experts=128, top_k=8),
        moe_need("gptq_v2_g64_act_order", hidden=1024, intermediate=256, experts=16, ep_size=2, dtype="float16"),
    ],
    ids=lambda need: f"{need.KIND}-{need.weight_format}",
)
def test_real_layers_at_every_size_and_in_a_graph(need):
    case = case_for(need)
    for tokens in (1, 17, 33, 64, 65, 1031):
        case.check(tokens)
    case.check(17, replay=True)


def launch_smallest_and_largest(architecture):
    common = {"device": architecture, "dtype": "bfloat16"}
    linear = case_for(linear_need("awq_g128", 64, 1024, bias=True, **common))
    for tokens in (2, 64):
        linear.run(*linear.inputs(tokens))
    experts = case_for(moe_need("gptq_g32_act_order", hidden=384, intermediate=32, experts=2, **common))
    experts.run(*experts.inputs(200))
    for wanted, tokens in ((Strip, 1), (Expanded, 256)):
        tuned = tuned_case(linear_need("awq_g128", 64, 256, **common), wanted)
        tuned.run(*tuned.inputs(tokens))


def test_kernels_compile_within_shared_memory_and_without_a_register_race():
    assert_compiles(launch_smallest_and_largest, "sm90")
