"""Structured output: holds requests to their grammars by resampling tokens under a mask."""
