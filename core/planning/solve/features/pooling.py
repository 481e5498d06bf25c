"""Finds the flags that an embedding model or a cross-encoder cannot take, or that have no effect on one."""

from collections.abc import Iterator

from core.api.models import ModelDescription
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag, given_settings

_REFUSED = (
    "speculative_algorithm",
    "enable_multimodal",
    "enable_dp_attention",
    "attn_dp_size",
    "pp_size",
    "enable_lora",
    "lora_paths",
    "enable_hierarchical_cache",
    "enable_memory_saver",
    "enable_deterministic_inference",
    "disaggregation_mode",
)
_UNUSED = (
    *("disable_radix_cache", "swa_full_tokens_ratio", "decode_attention_backend"),
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser", "sampling_defaults"),
)


def pooling_problems(settings: Settings, model: ModelDescription) -> Iterator[Problem]:
    for name in given_settings(settings, _REFUSED) if model.pooling else ():
        yield Problem(f"{flag(name)} is not supported for embeddings or reranking", (Edit.drop(name),))


def pooling_notes(settings: Settings, model: ModelDescription) -> Iterator[str]:
    for name in given_settings(settings, _UNUSED) if model.pooling else ():
        yield f"{flag(name)} has no effect on embeddings or reranking"
