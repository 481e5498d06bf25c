"""Conversations: messages and tools become a prompt, and a reply becomes reasoning, content and tool calls."""
