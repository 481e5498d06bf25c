"""The values of `--tool-call-parser` and `--reasoning-parser`.

The formats themselves are listed in `dialect.TOOL_FORMATS`. This module imports nothing, because planning uses it to
validate the flags.
"""

AUTO = "auto"
"""Detect the format from the chat template. This is the default of both flags."""
NONE = "none"

TOOL_CALL_PARSERS = (AUTO, NONE, "deepseekv3", "deepseekv31", "deepseekv32", "qwen", "llama3")
REASONING_PARSERS = (AUTO, NONE, "deepseek-r1", "deepseek-v3", "qwen3")

TOOL_CALL_ALIASES = {"qwen25": "qwen", "hermes": "qwen"}
REASONING_ALIASES = {"qwen3-thinking": "deepseek-r1"}
"""The two alias tables map SGLang's other names for these formats to the names above."""
