"""The tiny models of the sweep. All have so few tokens that a random draft is often right."""

from functools import partial

from core.testing.drafts import PAIRS, Pair, eagle3
from core.testing.drafts.pairs import SMALL_VOCAB
from core.testing.models import FAMILIES, write_checkpoint, write_quantized
from core_deepseek_v4.tiny import TINY as DEEPSEEK_V4
from core_minimax_m3.description import FAMILY as MINIMAX_M3
from plugins.deepseek_v4.tests import test_mtp as deepseek_v4_mtp
from plugins.spec_dflash.tests import test_dflash as dflash
from tests.models.test_gemma4_assistant import write_assistant
from tests.support import hybrid_mtp

NGRAM = {"speculative_algorithm": "NGRAM"}
MTP = {"speculative_algorithm": "NEXTN"}


def ngram(folder, config, **flags):
    config = FAMILIES[config] if isinstance(config, str) else config
    small = {"text_config": config["text_config"] | SMALL_VOCAB} if "text_config" in config else SMALL_VOCAB
    return Pair(folder, write_checkpoint(folder, config, **small), NGRAM | flags)


def quantized(folder, export):
    return Pair(folder, write_quantized(folder, export, **SMALL_VOCAB), NGRAM)


def deepseek_v4(folder):
    return Pair(folder, deepseek_v4_mtp.Reference(folder, folder / "body").target, MTP)


def gemma4_assistant(folder, family, clustered):
    target = write_checkpoint(folder, family)
    write_assistant(folder / "draft", family, clustered)
    return Pair(folder, target, MTP | {"speculative_draft_model_path": str(folder / "draft")})


MODELS = {
    **PAIRS,
    **{f"dflash-{name}": partial(dflash.write_pair, family=f, changes=c) for name, (f, c) in dflash.PAIRS.items()},
    **{
        f"{family}-mtp": partial(hybrid_mtp.write_pair, family=family)
        for family in ("qwen3.5", "qwen3.5-moe", "qwen3.5-with-tower", "nemotron-3-super")
    },
    **{
        name: partial(ngram, config=name) for name in ("gpt-oss", "mistral", "nemotron-h", "qwen3-next", "qwen3-vl-moe")
    },
    **{
        name: partial(quantized, export=name)
        for name in ("deepseek-fp8-block", "qwen3-moe-nvfp4-in-config", "modelopt-fp8")
    },
    "gpt-oss-eagle3": partial(eagle3, family="gpt-oss", layers=4, aux_hidden_state_layers=(2, 2, 1)),
    "gemma4-assistant": partial(gemma4_assistant, family="gemma4-moe", clustered=False),
    "gemma4-clustered": partial(gemma4_assistant, family="gemma4-small", clustered=True),
    "gemma3n": lambda folder: Pair(folder, write_checkpoint(folder, "gemma3n"), NGRAM),
    "deepseek-v4": partial(ngram, config=DEEPSEEK_V4 | deepseek_v4_mtp.SIZES),
    "deepseek-v4-mtp": deepseek_v4,
    "minimax-m3": partial(ngram, config=dict(MINIMAX_M3.tiny_configs["minimax-m3"])),
    "fallback-moe": partial(ngram, config="qwen3-moe", model_impl="transformers"),
    "fallback-window": partial(ngram, config="gemma3", model_impl="transformers"),
}
"""Each function that writes a `Pair` to a folder, by name."""
