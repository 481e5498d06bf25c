"""The table of cosines and sines for rotary position embeddings (RoPE)."""

from collections.abc import Sequence

import torch

from core.api import BuildContext


def cos_sin_table(frequencies: Sequence[float], magnitude: float, context: BuildContext) -> torch.Tensor:
    """Build the RoPE table that `QKTransform` takes. Angles are float32, as they were when the models were trained."""
    positions = torch.arange(context.context_length, dtype=torch.float32)
    angles = torch.outer(positions, torch.tensor(frequencies, dtype=torch.float32))
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude).to(context.device)
