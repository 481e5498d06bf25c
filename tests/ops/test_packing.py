"""Both row packers against plain indexing, at every word size."""

import pytest
import torch

from core.ops.packing import make_packer
from core.testing.kernels import assert_compiles

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = [(16, 40_000, 8), (12, 8200), (6, 4), (3, 2049)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("widths", WIDTHS)
def test_rows_are_packed_in_order_and_unpacked_over_nothing_else(widths, fused):
    tensors = [torch.randint(256, (6, width), dtype=torch.uint8, device=DEVICE) for width in widths]
    before, packer = torch.cat(tensors, dim=1), make_packer(tensors, fused)
    sources, destinations = torch.tensor([[9, 4, 1], [9, 0, 5]], device=DEVICE)[:, 1:]
    staging = torch.zeros(3 * packer.row_bytes, dtype=torch.uint8, device=DEVICE)
    packer.pack(sources, packed := staging[: 2 * packer.row_bytes])
    assert torch.equal(packed, before[sources].flatten()) and not staging[len(packed) :].any()
    packer.unpack(destinations, packed)
    assert torch.equal(torch.cat(tensors, dim=1), before[[4, 1, 2, 3, 4, 1]])


def launch_every_variant(architecture):
    for widths in WIDTHS:
        packer = make_packer([torch.empty((1, width), dtype=torch.uint8) for width in widths], fused=True)
        for copy in (packer.pack, packer.unpack):
            copy(torch.zeros(1, dtype=torch.int64), torch.empty(packer.row_bytes, dtype=torch.uint8))


@pytest.mark.slow
def test_the_kernel_compiles():
    assert_compiles(launch_every_variant, "sm90")
