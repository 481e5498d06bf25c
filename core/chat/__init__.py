"""Chat support: renders messages and tools to a prompt, and parses a reply into reasoning, content and tool calls.

A tool-call format is a subclass of `tool_format.ToolFormat`. The built-in ones are in `json_formats` (Qwen or Hermes,
Llama 3, DeepSeek V3 and V3.1) and `dsml` (DeepSeek V3.2). To add one, register it in `dialect.TOOL_FORMATS`, and add
its `--tool-call-parser` value to `names.TOOL_CALL_PARSERS`.

Reasoning is parsed in `reasoning`. `turn.next_turn` puts the pieces together for one request.
"""
