"""Helpers for testing a whole model."""
