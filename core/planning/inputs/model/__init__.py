"""The model, as its config and its tensors' headers describe it. Start at `checkpoint`."""
