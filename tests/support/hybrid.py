"""A tiny Qwen3.5 whose recurrent layers forget slowly, so that a lost or misplaced state changes its output."""

import torch

from core.testing.models import read_tensors, write_checkpoint, write_tensors


def write_hybrid(folder):
    """Write the checkpoint, and return the transformers model."""
    model = write_checkpoint(folder, "qwen3.5", max_position_embeddings=1024).requires_grad_(False)
    slow = {name: torch.full_like(each, -7) for name, each in model.state_dict().items() if name.endswith("A_log")}
    model.load_state_dict(slow, strict=False)
    write_tensors(folder, read_tensors(folder) | slow)
    return model
