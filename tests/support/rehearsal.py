"""Simulates an H200's start-up and a varied load on torch's meta device, where real sizes cost nothing.

No kernel runs. Triton only says which variant each launch would take, and a graph's replay launches nothing.
"""

import itertools
import json
import random
import sys
from contextlib import ExitStack, nullcontext
from pkgutil import resolve_name
from unittest.mock import MagicMock, patch

import torch
from PIL import Image
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction, create_function_from_signature

from core import SamplingParams
from core.api.kernels import launch
from core.engine.runner import launched, piecewise
from core.engine.sampling import logprobs
from core.engine.worker.startup import build
from core.messages import Media, Request
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing.kernels.compilation import run_without_interpreter

MULTIPROCESSORS, FREE_BYTES = 132, 100 * 2**30
LIBRARIES = ("quant:cutlass", "quant:cublaslt")
"""Backends that need their libraries, and whose Triton kernels are those of `deep_gemm`."""
BURSTS, LONGEST_PROMPTS = 100, (1, 20, 300, 3000, 30_000)


def rehearse(**flags):
    """Return the Triton variants that start-up launches, and those that serving launches."""
    return json.loads(run_without_interpreter(__name__, json.dumps(flags)))


class Variants:
    def __init__(self):
        self.launched = set()
        self._backend, self._binders = CUDABackend(GPUTarget("cuda", 90, 32)), {}

    def note(self, kernel, *arguments, grid, warmup, **keywords):
        if kernel.fn not in self._binders:
            self._binders[kernel.fn] = create_function_from_signature(kernel.signature, kernel.params, self._backend)
        _, kinds, options = self._binders[kernel.fn](*arguments, **keywords)
        self.launched.add(f"{kernel} {dict(zip(kernel.arg_names, kinds, strict=True))} {options}")


def stand_ins(variants):
    cuda = {name: MagicMock() for name in ("CUDAGraph", "Stream", "graph_pool_handle", "synchronize", "empty_cache")}
    cuda |= dict.fromkeys(("graph", "stream"), lambda *_, **__: nullcontext())
    cuda |= dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_reserved"), lambda: 0)
    yield patch.multiple(
        torch.cuda, **cuda, reset_peak_memory_stats=MagicMock(), mem_get_info=lambda: (FREE_BYTES, FREE_BYTES)
    )
    yield patch.object(JITFunction, "run", lambda kernel, *args, **kwargs: variants.note(kernel, *args, **kwargs))
    yield patch.object(launch, "_INTERPRETED_MULTIPROCESSORS", MULTIPROCESSORS)
    yield patch.dict(sys.modules, deep_gemm=MagicMock())  # The Triton kernels around its GEMMs still launch.
    yield patch.object(piecewise, "_borrowed", lambda tensor: tensor)
    for module in (launched, logprobs):
        yield patch.object(module, "download", lambda tensor: torch.ones_like(tensor, device="cpu"))
    yield patch.object(build.Prober, "probed_kernel", unprobed_kernel)


def unprobed_kernel(prober, binding, context):
    return None if binding.kind == "speculative" else resolve_name(binding.factory)(binding.need, context)


def random_image(rng, plan, prompt_length):
    """Return the media of a prompt: now and then an image of any size, somewhere in it."""
    if rng.random() < 0.8:
        return ()
    picture = Image.new("RGB", (rng.randint(9, 900), rng.randint(9, 900)), rng.randrange(2**24))
    processed = resolve_name(plan.towers[0].processor)(plan.towers[0])(picture)
    room = prompt_length - processed.tokens
    return (Media.of("image", rng.randint(0, room), processed),) if room >= 0 else ()


def serve_bursts(loop, plan):
    rng, ids = random.Random(0), itertools.count()
    scales = [min(each, plan.context_length // 3) for each in LONGEST_PROMPTS]
    shared = rng.choices(range(1000), k=max(scales))
    for _ in range(BURSTS):
        longest, prefix = rng.choice(scales), shared[: rng.randrange(rng.choice(scales))]
        for _ in range(rng.randint(1, rng.choice([1, 4, min(max(scales) // longest, plan.max_sequences)]))):
            prompt = prefix + rng.choices(range(1000), k=rng.randint(1, longest))
            media = random_image(rng, plan, len(prompt)) if plan.towers else ()
            loop.add(Request(next(ids), prompt, SamplingParams(), rng.randint(1, 6), [], media=media))
        for _ in range(rng.randint(1, 4)):
            loop.step()
    while not loop.idle:
        loop.step()


def _rehearse(flags):
    settings = make_settings(flags | {"gpu": "h200", "load_format": "dummy", "exclude_backend": LIBRARIES}, {})
    plan, variants = run_planner(settings, discover(), to_serve=False).plan, Variants()
    with ExitStack() as stack:
        for each in stand_ins(variants):
            stack.enter_context(each)
        loop = build.build(plan, device=torch.device("meta"))
        starting, variants.launched = variants.launched, set()
        serve_bursts(loop, plan)
    return sorted(starting), sorted(variants.launched)


if __name__ == "__main__":
    print(json.dumps(_rehearse(json.loads(sys.argv[1]))))
