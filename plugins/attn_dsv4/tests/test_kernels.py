"""Both backends' kernels and caches against `core.testing`'s formula. Without a GPU, Triton runs in its interpreter."""

import pytest

from core.api import CPU, E4M3
from core.kernel_checks import CompressedCase
from core.kernel_checks.attention.paged import Variation
from core.testing.kernels import HALF, SHARED_MEMORY_KIB, assert_compiles, attention_need, make_kernel
from core_attn_dsv4 import core_attention_backends, indexer
from core_attn_dsv4.factory import make_cache

TRITON, TORCH, LAYOUT = core_attention_backends()
SMALL = {"group_size": 3, "head_dim": 32, "rope_dim": 8, "window": 8, "page_size": 4}
LAYERS = {
    "window": {},
    "compressed": {"compress_ratio": 12},
    "indexed": {"compress_ratio": 4, "index_topk": 3, "index_heads": 16, "index_dim": 16},
}
FLASH = {"group_size": 64, "head_dim": 512, "rope_dim": 64, "window": 128}
FLASH_LAYERS = {
    "window": FLASH,
    "compressed": FLASH | {"compress_ratio": 128},
    "indexed": FLASH | {"compress_ratio": 4, "index_topk": 512, "index_heads": 64, "index_dim": 128},
}


def kernel_for(backend, phase, dtype, **changes):
    return make_kernel(backend, attention_need(phase, dtype, 1, variant="compressed", kv_layout=LAYOUT.name, **changes))


def check(kernel, shapes, replay=False, **variation):
    CompressedCase(kernel.need, kernel.context, make_cache, shapes, Variation(**variation)).check(kernel, replay=replay)


@pytest.mark.parametrize(("layer", "page_size"), [("window", 1), ("compressed", 24), ("indexed", 6)])
def test_torch_is_right_for_every_chunk_around_the_groups_and_the_window(layer, page_size):
    kernel = kernel_for(TORCH, "prefill", "float32", **SMALL | LAYERS[layer] | {"page_size": page_size}, device=CPU)
    check(kernel, [(count, length) for length in range(1, 27) for count in {1, length // 2 + 1}])


@pytest.mark.parametrize("layer", LAYERS)
def test_triton_prefills_new_and_continued_prompts(layer):
    check(kernel_for(TRITON, "prefill", "float32", **SMALL | LAYERS[layer]), [(2, 2), (3, 13), (2, 24)])


@pytest.mark.parametrize(("layer", "phase", "count"), [("compressed", "decode", 1), ("indexed", "verify", 2)])
def test_triton_splits_the_keys_in_a_graph(layer, phase, count):
    kernel = kernel_for(TRITON, phase, "float32", **SMALL | LAYERS[layer] | {"window": 20})
    assert kernel._tiling(2 * count, 24)[1] > 1
    check(kernel, [(count, 24), (count, 3)], replay=True, large_logits=True)


def test_triton_reads_and_writes_an_fp8_cache():
    check(kernel_for(TRITON, "decode", HALF, **SMALL | LAYERS["indexed"], kv_dtype=E4M3), [(1, 20)])


def test_the_indexer_takes_several_passes_if_its_scores_do_not_fit(monkeypatch):
    monkeypatch.setattr(indexer, "SCORE_BYTES", 2 * 4 * 144)  # Two tokens' rows.
    check(kernel_for(TRITON, "prefill", "float32", **SMALL | LAYERS["indexed"]), [(3, 21), (2, 17)])


@pytest.mark.gpu
@pytest.mark.parametrize("layer", FLASH_LAYERS)
def test_published_sizes_on_the_gpu(layer):
    prefill, decode, verify = (
        kernel_for(TRITON, phase, HALF, **FLASH_LAYERS[layer]) for phase in ("prefill", "decode", "verify")
    )
    check(prefill, [(1, 1), (17, 129), (1031, 4099)])
    check(decode, [(1, 20_000)], replay=True)
    check(decode, [(1, 1 + 61 * n) for n in range(67)], replay=True)
    check(verify, [(4, 2054), (4, 129)], replay=True)


def launch(architecture, layer, kv_dtype="bfloat16", batch_sizes=(1, 5)):
    """Launch a layer's kernels. The first batch size splits the keys, and the second does not."""
    kernel = kernel_for(TRITON, "decode", "bfloat16", **layer, kv_dtype=kv_dtype, device=architecture)
    for sequences in batch_sizes:
        shapes = [(1, kernel.need.selected_tokens + 9), *[(1, 1)] * (sequences - 1)]
        case = CompressedCase(kernel.need, kernel.context, make_cache, shapes)
        case.run(kernel, case.new_out())


def launch_a_small_layer(architecture):
    launch(architecture, SMALL | LAYERS["indexed"], batch_sizes=[1])


def launch_published_sizes(architecture):
    launch(architecture, FLASH_LAYERS["indexed"])
    launch(architecture, FLASH_LAYERS["window"], batch_sizes=[5])
    if architecture != "sm80":
        launch(architecture, FLASH_LAYERS["indexed" if architecture == "sm90" else "compressed"], E4M3)


def test_every_kernel_compiles():
    assert_compiles(launch_a_small_layer, "sm90")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_published_sizes_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_published_sizes, architecture)
