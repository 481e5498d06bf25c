"""OpenAI's completions and chat routes."""
