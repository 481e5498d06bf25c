"""The built-in plugins, which register through the same entry points and hooks as any other plugin.

- `storage`: the built-in KV cache layouts and weight formats.
- `torch`: reference kernels in plain PyTorch.
- `triton`: attention, linear and MoE kernels for NVIDIA GPUs.
- `tcp`: KV transfer between prefill and decode workers.
- `ngram`: speculative decoding by prompt lookup.
"""
