"""Chat support: renders messages and tools to a prompt, and parses a reply into reasoning, content and tool calls.

The tool-call and reasoning formats are plugins, and the built-in ones are in `core.backends.chat`. `dialect` picks a
model's formats, `reply` runs them on a reply, and `turn.next_turn` puts the pieces together for one request.
"""
