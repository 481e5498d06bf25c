"""Time every installed MoE runner and linear backend on this GPU. The backends' priorities are based on this."""

import argparse
from itertools import cycle, islice
from pkgutil import resolve_name

import torch
from triton.testing import do_bench_cudagraph

from core.api import FP8_BLOCK, UNQUANTIZED, BuildContext, LinearNeed, MoENeed, Need, Offer
from core.ops import load_ops
from core.planning.inputs.plugins.registry import discover
from core.testing import LinearCase, MoECase

TOKENS = (1, 16, 64, 256, 1024, 8192)
# Calls rotate through this many layers or routings, so that weights come from memory and not from the L2 cache.
ROTATION = 12


def needs(device: str, weight_format: str) -> dict[str, Need]:
    """Return the MoE and linear needs to time, by name. DeepSeek-V3's shapes are those of one rank at TP 8."""
    shared = {"device": device, "dtype": "bfloat16", "weight_format": weight_format}
    grouped = {"routing": "sigmoid_biased", "groups": 8, "kept_groups": 4}
    return {
        "DeepSeek-V3 experts": MoENeed(**shared, hidden=7168, intermediate=256, experts=256, top_k=8, **grouped),
        "Qwen3-30B-A3B experts": MoENeed(
            **shared, hidden=2048, intermediate=768, experts=128, top_k=8, routing="softmax_renormalized"
        ),
        "DeepSeek-V3 attention input": LinearNeed(**shared, rows=2112, columns=7168),
        "DeepSeek-V3 attention output": LinearNeed(**shared, rows=7168, columns=2048),
    }


def microseconds(cases: list[LinearCase] | list[MoECase], tokens: int) -> float:
    calls = [(case.run, case.inputs(tokens)) for case in islice(cycle(cases), ROTATION)]

    def run_all() -> None:
        for run, inputs in calls:
            run(*inputs)

    return 1e3 * do_bench_cudagraph(run_all, rep=1, return_mode="median") / ROTATION


def is_skipped(backend: object, need: Need) -> bool:
    """Whether to skip a backend: the torch reference, and opt-in kernels such as those that take an hour to build."""
    is_reference = backend.name == "torch" and need.weight_format != UNQUANTIZED
    return is_reference or not backend.auto_on_gpu or bool(backend.auto_requires)


def covers(offers: list[Offer], need: Need) -> bool:
    return any(not offer.objections(need) for offer in offers)


@torch.inference_mode()
def main() -> None:
    registry = discover()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weight_format", nargs="?", choices=registry.formats, default=FP8_BLOCK)
    weight_format = parser.parse_args().weight_format
    context = BuildContext(
        device=torch.device("cuda"),
        dtype=torch.bfloat16,
        max_sequences=256,
        max_tokens=max(TOKENS),
        context_length=max(TOKENS),
        fused_ops=True,
        route=load_ops(fused=True).route,
        options={name: flag.default for name, flag in registry.flags.items()},
    )
    print(f"{torch.cuda.get_device_name()}, {weight_format}, microseconds for this many tokens")
    print(" " * 40, *(f"{tokens:8}" for tokens in TOKENS))
    for site, need in needs("sm{}{}".format(*torch.cuda.get_device_capability()), weight_format).items():
        for backend in (each.backend for each in registry.of_kind(need.KIND)):
            if covers(backend.offers, need) and not is_skipped(backend, need):
                kernel, codec = resolve_name(backend.factory)(need, context), registry.formats[weight_format]
                is_moe = isinstance(need, MoENeed)
                cases = [MoECase(kernel, codec)] if is_moe else [LinearCase(kernel, codec) for _ in range(ROTATION)]
                print(f"{site:30}{backend.name:10}", *(f"{microseconds(cases, tokens):8.1f}" for tokens in TOKENS))


if __name__ == "__main__":
    main()
