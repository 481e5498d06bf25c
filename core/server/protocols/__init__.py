"""The HTTP routes: OpenAI's API, SGLang's `/generate` and the control routes."""
