"""Guessing tokens ahead, and verifying them in one pass of the target."""
