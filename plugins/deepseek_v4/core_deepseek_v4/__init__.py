"""The DeepSeek-V4 model family, Flash and Pro, with its multi-token prediction (MTP) layer as a draft model."""

from core.api import hookimpl
from core.api.models import DraftFamily, ModelFamily
from core_deepseek_v4.description import describe, describe_draft, draft_prefix
from core_deepseek_v4.tiny import TINY_CONFIGS

CORE_API_VERSION = 2

_ARCHITECTURES = ("DeepseekV4ForCausalLM",)


@hookimpl
def core_model_families() -> list[ModelFamily]:
    return [
        ModelFamily(
            name="deepseek_v4",
            architectures=_ARCHITECTURES,
            describe=describe,
            tiny_configs=TINY_CONFIGS,
            pipelined=True,
        )
    ]


@hookimpl
def core_draft_families() -> list[DraftFamily]:
    return [
        DraftFamily(
            name="deepseek_v4_mtp",
            architectures=_ARCHITECTURES,
            kinds={"mtp": "an MTP layer in the target"},
            describe=describe_draft,
            prefix_in_target=draft_prefix,
        )
    ]
