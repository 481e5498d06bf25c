"""The built-in GPU profiles."""

from core.api import GPUProfile, hookimpl


@hookimpl
def core_gpu_profiles() -> list[GPUProfile]:
    return [
        GPUProfile("a100", "sm80", 81_920, 2039),
        GPUProfile("a10", "sm86", 23_028, 600),
        GPUProfile("l4", "sm89", 23_034, 300),
        GPUProfile("l40s", "sm89", 46_068, 864),
        GPUProfile("rtx4090", "sm89", 24_564, 1008),
        GPUProfile("h100", "sm90", 81_559, 3350),
        GPUProfile("h200", "sm90", 143_771, 4800),
        GPUProfile("h20", "sm90", 97_871, 4000),
        GPUProfile("b200", "sm100", 183_359, 8000),
        GPUProfile("gb200", "sm100", 189_471, 8000),
        GPUProfile("b300", "sm103", 275_040, 7750),
        GPUProfile("gb300", "sm103", 284_208, 8000),
        GPUProfile("rtx5090", "sm120", 32_607, 1792),
        GPUProfile("rtxpro6000", "sm120", 97_887, 1792),
    ]
