import pytest
from packaging.specifiers import SpecifierSet

from core.api import FP8_BLOCK, UNQUANTIZED
from core.testing.kernels.building import ARCHITECTURE, GPU_TOKEN_COUNTS, moe_need, offer_for
from core_moe_cutlass import core_moe_runners
from tests.support.emulation import uneven_case
from tests.support.sgl_emulation import emulate_sgl_kernel

BACKEND, _ = core_moe_runners()
OFFER = BACKEND.offers[0]
DEEPSEEK = {"experts": 256, "top_k": 8, "routing": "sigmoid_biased", "groups": 8, "kept_groups": 4, "routed_scale": 2.5}


@pytest.mark.parametrize("device", ["sm90", "sm100"])
@pytest.mark.parametrize(("intermediate", "ep_size"), [(128, 1), (256, 1), (2048, 8)])
def test_deepseek_fits(device, intermediate, ep_size):
    sizes = {"hidden": 7168, "intermediate": intermediate, "ep_size": ep_size}
    assert offer_for(BACKEND, moe_need(FP8_BLOCK, device=device, **sizes, **DEEPSEEK))


@pytest.mark.parametrize(
    "change",
    [{"device": "sm89"}, {"device": "sm120"}, {"weight_format": UNQUANTIZED}, {"intermediate": 192}, {"experts": 2048}],
    ids=str,
)
def test_a_refusal_names_the_trait(change):
    need = moe_need(**{"weight_format": FP8_BLOCK, "device": "sm90"} | change)
    assert [mismatch.trait for mismatch in OFFER.objections(need)] == list(change)


@pytest.mark.parametrize("shape", [{}, {"experts": 18, "top_k": 3, "ep_size": 2}], ids=["one rank", "two ranks"])
def test_calls_fit_the_library_and_match_the_formula(monkeypatch, shape):
    version = emulate_sgl_kernel(monkeypatch, "core_moe_cutlass.grouped")
    assert version in SpecifierSet(BACKEND.requires[0].versions)
    case = uneven_case(BACKEND, moe_need(FP8_BLOCK, hidden=384, **shape))
    for tokens in (0, 1, 17):
        case.check(tokens)


@pytest.mark.gpu
@pytest.mark.skipif(ARCHITECTURE not in ("sm90", "sm100"), reason="not offered on this GPU")
@pytest.mark.parametrize(
    "shape",
    [
        {"hidden": 7168, "intermediate": 256, **DEEPSEEK},
        {"hidden": 384, "intermediate": 128, "dtype": "float16", "routing": "softmax"},
        {"hidden": 1024, "intermediate": 384, "experts": 18, "top_k": 3, "ep_size": 2},
    ],
    ids=["DeepSeek", "narrow", "two ranks"],
)
def test_experts_match_the_formula(shape):
    pytest.importorskip("sgl_kernel")
    case = uneven_case(BACKEND, moe_need(FP8_BLOCK, **shape))
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
    for tokens in (17, 1031):
        case.check(tokens, replay=True)
