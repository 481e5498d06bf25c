"""Llama, and the families that differ from it only in biases, q/k norms, windows, multipliers and experts."""
