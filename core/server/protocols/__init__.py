"""The HTTP routes: OpenAI's API, SGLang's `/generate` and the control routes.

To find where a sampling field is parsed, start at `sampling_fields`.
"""
