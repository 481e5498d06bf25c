"""Structured output, with llguidance. It is imported only once a request has a grammar."""
