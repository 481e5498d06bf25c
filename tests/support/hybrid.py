"""A tiny hybrid model whose recurrent layers forget slowly, so that a lost or misplaced state changes its output."""

import torch

from core.testing.models import read_tensors, write_checkpoint, write_tensors


def write_hybrid(folder, family="qwen3.5"):
    """Write the checkpoint, and return the transformers model."""
    model = write_checkpoint(folder, family, max_position_embeddings=1024).requires_grad_(False)
    slow = {name: torch.full_like(each, -7) for name, each in model.state_dict().items() if name.endswith("A_log")}
    assert slow
    model.load_state_dict(slow, strict=False)
    tensors = read_tensors(folder)  # Their names may differ from the model's.
    write_tensors(folder, {name: each.fill_(-7) if name.endswith("A_log") else each for name, each in tensors.items()})
    return model
