"""Qwen3-VL, dense or MoE: Qwen3 with M-RoPE and DeepStack, and the vision tower that Qwen3.5 has too."""
