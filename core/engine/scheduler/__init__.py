"""Continuous batching: chooses which requests run in each step. It imports no torch."""
