"""Finds and reads a model's files. Only `loader` reads weight data, and only it and `assembly` import torch."""
