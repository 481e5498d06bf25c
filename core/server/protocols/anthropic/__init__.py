"""Anthropic's Messages API: `body` parses a request, `request` translates it to chat, and `reply` renders the reply."""
