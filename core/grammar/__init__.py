"""Structured output (constrained decoding) with llguidance, which is imported only once a request has a grammar."""
