"""MiniMax-M3, text only: the model family, its block-sparse attention and its chat format. This imports no kernel."""

from core.api import AttentionBackend, ChatFormat, KVLayout, hookimpl
from core.api.models import ModelFamily
from core_minimax_m3 import attention, chat
from core_minimax_m3.description import FAMILY

CORE_API_VERSION = 2


@hookimpl
def core_model_families() -> list[ModelFamily]:
    return [FAMILY]


@hookimpl
def core_attention_backends() -> list[AttentionBackend | KVLayout]:
    return [attention.TRITON, attention.TORCH, attention.LAYOUT]


@hookimpl
def core_chat_formats() -> list[ChatFormat]:
    return [chat.TOOL_CALLS, chat.REASONING]
