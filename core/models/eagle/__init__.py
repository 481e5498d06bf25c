"""EAGLE and EAGLE3 drafts: one Llama layer that reads the features of any target."""
