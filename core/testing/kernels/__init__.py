"""Helpers for testing one kernel."""
