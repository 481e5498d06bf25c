"""EAGLE and EAGLE3 draft models: one Llama layer that reads the hidden states of any target."""
