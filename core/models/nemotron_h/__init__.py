"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, an MLP or an MoE block."""
