"""Known defects: FlashInfer releases in which the kernels that this plugin calls hang, crash or give wrong results.

Each comment says how to recognize the fix in the wheel of the `fixed_in` release. A range that starts at 0.6.12, the
oldest release that the plugin supports, was not traced further back.
"""

from core.api import NVFP4, UNQUANTIZED, Between, KnownDefect, Library


def _defect(since: str, fixed_in: str, thread: str, summary: str, **traits: object) -> KnownDefect:
    return KnownDefect(
        library=Library("flashinfer-python", f">={since},<{fixed_in}"),
        fixed_in=fixed_in,
        link=f"https://github.com/flashinfer-ai/flashinfer/{thread}",
        summary=summary,
        traits=traits,
    )


DEFECTS = [
    _defect(
        "0.6.2",
        "0.6.7",
        "issues/2704",
        "fp4_quantize writes past its scale buffer when a step has 1,024 tokens or more and not a multiple of 16",
        weight_format=NVFP4,
    ),
    # artifacts.py names new GEMM cubins (pull 3973). Before 0.6.14, routing and finalizing also ignore `enable_pdl`.
    _defect("0.6.8", "0.6.15", "issues/3279", "the expert GEMMs can hang under programmatic dependent launch"),
    # The launcher allocates `max_num_padded_tokens + 1` entries.
    _defect("0.6.12", "0.6.16", "pull/4237", "the expert GEMMs read past the route map, and crash at random"),
    # `Bf16MoeLauncher` pads its buffers with `maybeGetMinTokenCount` (pull 4319).
    _defect(
        "0.6.12",
        "0.6.18",
        "issues/3427",
        "BF16 experts make an illegal memory access at random in small steps",
        weight_format=UNQUANTIZED,
    ),
    # The DeepSeek routing kernel adds an epsilon to the sum that it divides by.
    _defect(
        "0.6.12",
        "0.6.17",
        "pull/3946",
        "the grouped router returns NaN for a token whose chosen experts all have very low logits",
        routing="sigmoid_biased",
        groups=Between(2, 8),
    ),
    # The router's policy has `kNeedsRawScores`. An epsilon in 0.6.15 (pull 3803) only turned the NaN into zeros.
    _defect(
        "0.6.12",
        "0.6.18",
        "pull/3875",
        "the ungrouped router rounds small scores away against the bias, and returns NaN or zero weights",
        routing="sigmoid_biased",
        groups=1,
    ),
]
