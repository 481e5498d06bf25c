"""Releasing and resuming memory. On a CPU the same code gives pages back to the kernel, which then reads as zeros."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from core import Engine, RequestError, SamplingParams
from core.engine.memory import blocks
from core.engine.memory.saver import MemoryPool
from core.testing.models import greedy, logprob_gaps, random_prompt, write_checkpoint
from tests.support.training import PROMPT, assert_serves, trained

DRIVER = """
#include <assert.h>
#include <cuda.h>
#include <sys/mman.h>
#define PAGE (2 << 20)
long room = 4L * PAGE, reserved;
static void check(const CUmemAllocationProp *p) {
  assert(p->type == CU_MEM_ALLOCATION_TYPE_PINNED && p->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  assert(p->location.id == 3 && !p->requestedHandleTypes && !p->win32HandleMetaData && !p->allocFlags.usage);
}
long properties_size = sizeof(CUmemAllocationProp);
CUresult cuMemGetAllocationGranularity(size_t *g, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f) {
  check(p); assert(f == CU_MEM_ALLOC_GRANULARITY_MINIMUM); *g = PAGE; return 0;
}
CUresult cuMemAddressReserve(CUdeviceptr *at, size_t n, size_t align, CUdeviceptr hint, unsigned long long f) {
  assert(n % PAGE == 0 && !align && !hint && !f); reserved += n;
  *at = (CUdeviceptr)mmap(0, n, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); return 0;
}
CUresult cuMemAddressFree(CUdeviceptr at, size_t n) { reserved -= n; return munmap((void *)at, n); }
CUresult cuMemCreate(CUmemGenericAllocationHandle *h, size_t n, const CUmemAllocationProp *p, unsigned long long f) {
  check(p); if (n > room) return CUDA_ERROR_OUT_OF_MEMORY; room -= n; *h = n << 20; return 0;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle h) { room += h >> 20; return 0; }
CUresult cuMemMap(CUdeviceptr at, size_t n, size_t offset, CUmemGenericAllocationHandle h, unsigned long long f) {
  return h != n << 20 || offset || f;
}
CUresult cuMemSetAccess(CUdeviceptr at, size_t n, const CUmemAccessDesc *d, size_t count) {
  assert(count == 1 && d->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE && d->location.id == 3);
  return mprotect((void *)at, n, PROT_READ | PROT_WRITE);
}
CUresult cuMemUnmap(CUdeviceptr at, size_t n) { return mprotect((void *)at, n, PROT_NONE); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_driver_calls_fit_the_declarations_in_nvidias_header(tmp_path, monkeypatch):
    include = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", f"-I{include}", "-o", tmp_path / "driver.so", "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    driver, device = ctypes.CDLL(tmp_path / "driver.so"), torch.device("cuda", 3)
    monkeypatch.setattr(blocks, "_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    room, reserved, size = (ctypes.c_long.in_dll(driver, name) for name in ("room", "reserved", "properties_size"))
    assert size.value == ctypes.sizeof(blocks._Properties)

    first = blocks.allocate(5 * 2**20, device)
    first.unmap()
    second = blocks.allocate(3 * 2**20, device)
    with pytest.raises(torch.OutOfMemoryError):
        first.map()
    del second
    first.map()
    interface = first.__cuda_array_interface__
    ctypes.memset(interface["data"][0], 1, *interface["shape"])
    assert (room.value, reserved.value) == (2 * 2**20, 6 * 2**20)


def test_a_pool_releases_only_zeros_that_stay_zeros():
    pool = MemoryPool(device := torch.device("cpu"))
    with pool.taking_zeros():
        cache, scales = torch.zeros(2, 4096, device=device), torch.zeros((4096,), device=device).add_(1)
    cache += 1
    pool.release()
    assert (cache.sum(), scales.sum()) == (0, 4096)


@pytest.mark.parametrize("family", ["qwen3-moe", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_released_weights_come_back_from_a_backup_or_an_update(family, tiny, monkeypatch):
    folder, model = tiny(family)
    engine, new = Engine(folder, device="cpu", enable_memory_saver=True, max_total_tokens=512), trained(model)
    pools = engine._loop.rollouts._pools
    assert_serves(engine, model)
    engine.release_memory_occupation(backup_weights=True)
    assert all(pool.nbytes and not any(each.data.any() for each in pool._entries) for pool in pools.values())
    for call in (lambda: engine.generate([PROMPT]), lambda: engine.update_weights(new.state_dict())):
        with pytest.raises(RequestError, match="released"):
            call()
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="stays released"):
        patch.setattr(blocks.HostBlock, "map", lambda _: (_ for _ in ()).throw(torch.OutOfMemoryError("full")))
        engine.resume_memory_occupation()
    engine.resume_memory_occupation()
    assert assert_serves(engine, model).cached_tokens == 0

    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    with pytest.raises(RequestError, match="all weights must be sent again"):
        engine.generate([PROMPT])
    engine.release_memory_occupation(["kv_cache"])
    engine.update_weights(new.state_dict())
    engine.resume_memory_occupation(["kv_cache"])
    assert_serves(engine, new)


@pytest.mark.gpu
@pytest.mark.usefixtures("whole_gpu")
def test_graphs_survive_a_release_and_an_update(tmp_path):
    model = write_checkpoint(tmp_path, "qwen3", head_dim=128, hidden_size=1024, intermediate_size=1024)
    limits = {"max_total_tokens": 2**20, "max_running_requests": 4, "chunked_prefill_size": 64}
    engine, new = Engine(tmp_path, enable_memory_saver=True, **limits), trained(model, spread=0.02)
    prompts = [random_prompt(5 + 13 * n) for n in range(4)]
    assert engine.plan.graph_batch_sizes

    def gap(oracle):
        gaps = logprob_gaps(oracle, prompts, engine.generate(prompts, SamplingParams(max_tokens=8, logprobs=0)))
        return sum(gaps) / len(gaps)

    before, free = engine.generate(prompts, greedy()), torch.cuda.mem_get_info()[0]
    engine.release_memory_occupation(backup_weights=True)
    assert torch.cuda.mem_get_info()[0] - free >= engine._loop.kv_tokens * engine.plan.kv.bytes_per_token
    engine.resume_memory_occupation()
    assert [each.token_ids for each in engine.generate(prompts, greedy())] == [each.token_ids for each in before]
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights({name: each.cuda() for name, each in new.state_dict().items()})
    assert gap(new) < 0.05 < gap(model)
