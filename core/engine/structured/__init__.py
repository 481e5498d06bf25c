"""Structured output: enforces each request's grammar by resampling its tokens under a mask."""
