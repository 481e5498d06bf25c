"""The HTTP routes: OpenAI's and Anthropic's APIs, SGLang's `/generate` and the control routes.

To find where a sampling field is parsed, start at `sampling_fields`. The three chat protocols meet in `chat_request`.
"""
