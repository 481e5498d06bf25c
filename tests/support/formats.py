"""The built-in weight formats by name, for tests that run on each of them."""

from core.backends import storage

FORMATS = {each.name: each for each in storage.core_quant_methods()}
