"""Checks of linear, MoE and LoRA kernels, and of weight formats."""
