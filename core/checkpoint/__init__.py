"""A model's files. Only `loader` imports torch or reads weight data."""
