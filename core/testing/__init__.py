"""Checks of a kernel against plain float32 formulas. The start-up probe runs them, and so can a plugin's tests."""

from core.testing.attention import AttentionCase, check_attention
from core.testing.compare import assert_close
from core.testing.matrices import Codec, LinearCase, MoECase

__all__ = ["AttentionCase", "Codec", "LinearCase", "MoECase", "assert_close", "check_attention"]
