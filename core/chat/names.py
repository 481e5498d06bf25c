"""The values of `--tool-call-parser` and `--reasoning-parser`. Planning checks them, so this imports nothing."""

AUTO = "auto"
"""Tells the format from the chat template. It is the default of both flags."""
NONE = "none"

TOOL_CALL_PARSERS = (AUTO, NONE, "deepseekv3", "deepseekv31", "deepseekv32", "qwen", "llama3")
REASONING_PARSERS = (AUTO, NONE, "deepseek-r1", "deepseek-v3", "qwen3")

TOOL_CALL_ALIASES = {"qwen25": "qwen", "hermes": "qwen"}
REASONING_ALIASES = {"qwen3-thinking": "deepseek-r1"}
"""SGLang's other names for the same formats."""
