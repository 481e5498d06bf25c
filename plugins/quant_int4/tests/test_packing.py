"""The codecs against words that the exporters packed: AutoAWQ, AutoGPTQ, GPTQModel and compressed-tensors.

The plugin's README gives their versions.
Each exporter was given 32 rows of `(CODES - zeros) * SCALES`, in groups of 32 columns. The words here are those of the
first eight rows.
"""

from pkgutil import resolve_name

import numpy as np
import pytest
import torch

import core_quant_int4

FORMATS = {each.name: each for each in core_quant_int4.core_quant_methods()[1:]}
ROW, COLUMN, GROUP = torch.arange(8)[:, None], torch.arange(64), torch.arange(2)
CODES = (ROW * ROW + 3 * COLUMN + COLUMN * COLUMN // 7 + ROW * COLUMN) % 16
SCALES = (1 + ROW + 8 * GROUP) / 64
ZEROS = (5 * ROW + 7 * GROUP + 6) % 16
POSITIVE_ZEROS = 1 + ZEROS % 15  # With a zero of 0, AutoGPTQ overwrites the rest of the word.

AWQ_QWEIGHT = """
    19914040 b1f5d793 59596ee6 02ce064a bb33aeae 64a84602 2e2eff77 e8a4a8ec
    a22a5151 6ca00ac6 3737c44c 02ce8ec2 dd554848 b9fd13df 9595ee66 713db9fd
    5dd58484 4a8e602c 37374cc4 24e0286c 22aa1515 206402ce 2e2eff77 2ce8ec20
    3bb3eaea 4a8ee8a4 5959e66e 7935f539 99110404 b9fd13df d9d922aa 0ac64286
    3bb36262 6ca0824e aeaeb33b e0ace428 22aa1515 64a84602 b7b78800 0ac6ca0e
    5dd50c0c b1f55f1b 1515a22a 7935f539 dd554848 4286ac68 b7b70088 2ce864a8
    a22ad9d9 286c4e0a aeaeb33b 24e0286c bb33aeae 428624e0 d9d9aa22 713d3175
    1991c8c8 b1f55f1b 5959e66e 02ce8ec2 bb332626 64a8ce8a 2e2e77ff e8a42064
"""
# The same from both GPTQ exporters, in both formats, with and without act-order. compressed-tensors packs these words
# too, but stores them transposed.
GPTQ_QWEIGHT = """
    c72ea630 4e83e951 e70a4e94 a2a3c5f9 8f6e6e70 8e4b2919 af4a06d4 e26b05b1
    d6f82c61 d5d5e70a f6d4c4c5 39f5c3a2 9e38e4a1 159d27c2 be148c05 79bd036a
    07e5c4c4 8e4a07e5 27c16c28 e26ae38d cf258c04 ce0247ad ef012468 22222345
    6af49e4a 69d159e3 8ad036ae cdf1358b 2234568a a99999ab 4210feee 0db97543
    e0258be2 678ace03 00012346 cbaaaaab a8654322 a7420ecb c841eb86 0b62ea63
    88889abc 87655555 a8643210 eb8531fd 40c852fc c72d951d 60a4fa50 2b4d71b5
    520ecba9 d9630eca 72ea630d 3d83ea62 1a4e83e9 192b4e82 3a2a2b4d 7d4b2a2a
    4fa62eb8 4e83e951 6f82c61c a2a3c5f9 07e6e6f8 8e4b2919 27c28e5c e26b05b1
"""
GPTQ_QZEROS = {
    "AutoGPTQ": ("gptq", "940a50b6 0b61c72d", POSITIVE_ZEROS),
    "GPTQModel": ("gptq", "83e93fa5 fa50b61c", ZEROS),
    "GPTQModel v2": ("gptq_v2", "94fa50b6 0b61c72d", ZEROS),
}


def from_disk(words, height):
    return torch.from_numpy(np.frombuffer(bytes.fromhex(words), ">i4").astype(np.int32)).view(height, -1).T


def dequantize(name, tensors):
    return resolve_name(FORMATS[name].dequantize)(tensors)


def test_awq_as_autoawq_packs_it():
    tensors = {"qweight": from_disk(AWQ_QWEIGHT, 64), "qzeros": from_disk("9f5b4a06 06c2b17d", 2)}
    matrix = dequantize("awq_g32", tensors | {"scales": SCALES.half()})
    assert torch.equal(matrix, (CODES - ZEROS[:, COLUMN // 32]) * SCALES[:, COLUMN // 32])


@pytest.mark.parametrize("exporter", GPTQ_QZEROS)
@pytest.mark.parametrize(("suffix", "g_idx"), [("g32", COLUMN // 32), ("g32_act_order", COLUMN * 5 % 64 // 32)])
def test_gptq_as_its_exporters_pack_it(exporter, suffix, g_idx):
    packing, qzeros, zeros = GPTQ_QZEROS[exporter]
    tensors = {"qweight": from_disk(GPTQ_QWEIGHT, 8), "qzeros": from_disk(qzeros, 2), "scales": SCALES.half()}
    matrix = dequantize(f"{packing}_{suffix}", tensors | {"g_idx": g_idx[None].int()})
    assert torch.equal(matrix, (CODES - zeros[:, g_idx]) * SCALES[:, g_idx])


def test_compressed_tensors_as_its_library_packs_it():
    tensors = {"weight_packed": from_disk(GPTQ_QWEIGHT, 8), "weight_scale": SCALES}
    assert torch.equal(dequantize("compressed_g32", tensors), (CODES - 8) * SCALES[:, COLUMN // 32])
    matrix = dequantize("compressed_asym_g32", tensors | {"weight_zero_point": from_disk("94fa50b6 0b61c72d", 2)})
    assert torch.equal(matrix, (CODES - ZEROS[:, COLUMN // 32]) * SCALES[:, COLUMN // 32])


@pytest.mark.parametrize("name", FORMATS)
def test_quantizing_fills_the_schema_and_errs_by_half_a_step(name):
    matrix = torch.rand(24, 160, generator=torch.Generator().manual_seed(0)) * 1.5 - 0.5
    tensors = resolve_name(FORMATS[name].quantize)(matrix)
    schema = {spec.suffix: (spec.shape(24, 160), getattr(torch, spec.dtype)) for spec in FORMATS[name].tensors}
    assert {suffix: (each.shape, each.dtype) for suffix, each in tensors.items()} == schema
    # Fifteen steps span the range of 1.5. Without a zero point, seven steps reach the largest value, which is 1.
    step = 1.5 / 15 if {"qzeros", "weight_zero_point"} & schema.keys() else 1 / 7
    assert (dequantize(name, tensors) - matrix).abs().max() <= step / 2 + 0.001
