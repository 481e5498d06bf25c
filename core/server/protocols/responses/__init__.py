"""OpenAI's Responses API: `body` parses a request, `request` translates it to chat, and `reply` renders the reply."""
