"""Qwen3.5 to 3.8 and Qwen3-Next: Gated DeltaNet layers between gated attention layers, dense or MoE, with MTP."""
