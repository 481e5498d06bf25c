"""Gemma 4, dense and MoE, with its vision tower. It builds on the modules of Gemma 3."""
