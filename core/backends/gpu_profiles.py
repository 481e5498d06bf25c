"""The built-in GPU profiles."""

from core.api import GPUProfile, hookimpl


@hookimpl
def core_gpu_profiles() -> list[GPUProfile]:
    return [
        GPUProfile("a100", "sm80", 81_920, 2039, 312, 300),
        GPUProfile("a10", "sm86", 23_028, 600, 125),
        GPUProfile("l4", "sm89", 23_034, 300, 121),
        GPUProfile("l40s", "sm89", 46_068, 864, 362),
        GPUProfile("rtx4090", "sm89", 24_564, 1008, 165),
        GPUProfile("h100", "sm90", 81_559, 3350, 989, 450),
        GPUProfile("h200", "sm90", 143_771, 4800, 989, 450),
        GPUProfile("h20", "sm90", 97_871, 4000, 148, 450),
        GPUProfile("b200", "sm100", 183_359, 8000, 2250, 900),
        GPUProfile("gb200", "sm100", 189_471, 8000, 2500, 900),
        GPUProfile("b300", "sm103", 275_040, 7750, 2250, 900),
        GPUProfile("gb300", "sm103", 284_208, 8000, 2500, 900),
        GPUProfile("rtx5090", "sm120", 32_607, 1792, 210, 64),
        GPUProfile("rtxpro6000", "sm120", 97_887, 1792, 504, 64),
    ]
