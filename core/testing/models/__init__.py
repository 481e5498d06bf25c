"""Test a backend inside a whole model: write a tiny checkpoint, generate from it, and compare with transformers.

The transformers model with the same weights is called the oracle.
"""

from core.testing.models.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from core.testing.models.families import FAMILIES
from core.testing.models.oracle import assert_matches, greedy, logprob_gaps, random_prompt
from core.testing.models.quantized import QUANTIZED, QuantizedExport, write_quantized
from core.testing.models.ranks import generate, plan_for

__all__ = [
    "FAMILIES",
    "QUANTIZED",
    "QuantizedExport",
    "assert_matches",
    "edit_config",
    "generate",
    "greedy",
    "logprob_gaps",
    "plan_for",
    "random_prompt",
    "read_tensors",
    "write_checkpoint",
    "write_quantized",
    "write_tensors",
]
