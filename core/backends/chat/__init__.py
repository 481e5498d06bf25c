"""The built-in tool-call and reasoning formats, under SGLang's parser names."""

from core.api import ChatFormat, ChatFormatKind, hookimpl


def _declare(kind: ChatFormatKind, name: str, factory: str, *aliases: str, priority: int = -1) -> ChatFormat:
    return ChatFormat(name=name, kind=kind, factory=f"{__name__}.{factory}", aliases=aliases, priority=priority)


@hookimpl
def core_chat_formats() -> list[ChatFormat]:
    return [
        _declare("tool_call", "deepseekv3", "json_calls:DeepSeekV3"),
        _declare("tool_call", "deepseekv31", "json_calls:DeepSeekV31"),
        _declare("tool_call", "deepseekv32", "xml_calls:DeepSeekV32"),
        _declare("tool_call", "deepseekv4", "xml_calls:DeepSeekV4"),
        _declare("tool_call", "gemma4", "gemma4:Gemma4Calls"),
        _declare("tool_call", "glm", "xml_calls:Glm", "glm45"),
        _declare("tool_call", "glm47", "xml_calls:Glm47"),
        _declare("tool_call", "gpt-oss", "harmony:HarmonyCalls"),
        _declare("tool_call", "kimi_k2", "json_calls:KimiK2"),
        _declare("tool_call", "llama3", "json_calls:Llama3"),
        _declare("tool_call", "minimax-m2", "xml_calls:MiniMaxM2"),
        _declare("tool_call", "mistral", "json_calls:Mistral"),
        _declare("tool_call", "muse", "muse:MuseCalls"),
        _declare("tool_call", "pythonic", "pythonic:Pythonic"),
        _declare("tool_call", "qwen", "json_calls:Qwen", "qwen25", "hermes"),
        _declare("tool_call", "qwen3_coder", "xml_calls:Qwen3Coder"),
        _declare("reasoning", "gemma4", "gemma4:Gemma4Reasoning"),
        _declare("reasoning", "glm45", "reasoning:Glm45"),
        _declare("reasoning", "gpt-oss", "harmony:HarmonyChannels"),
        _declare("reasoning", "kimi_k2", "reasoning:KimiK2"),
        _declare("reasoning", "minimax", "reasoning:MiniMax"),
        _declare("reasoning", "minimax-append-think", "reasoning:MiniMaxAppendThink"),
        _declare("reasoning", "mistral", "reasoning:Mistral"),
        _declare("reasoning", "muse", "muse:MuseChannels"),
        _declare("reasoning", "nemotron_3", "reasoning:Nemotron3"),
        # These three also recognise other families' templates, so they come last, from the most to the least specific.
        _declare("reasoning", "qwen3", "reasoning:Qwen3", priority=-2),
        _declare("reasoning", "deepseek-r1", "reasoning:DeepSeekR1", "qwen3-thinking", priority=-3),
        _declare("reasoning", "deepseek-v3", "reasoning:DeepSeekV3", "deepseek-v4", priority=-4),
    ]
