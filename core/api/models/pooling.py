"""How an embedding model or a cross-encoder turns a text's hidden states into one vector."""

from typing import Literal

from msgspec import Struct

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""A way to reduce a text's hidden states, under its name in sentence-transformers."""


class Pooling(Struct, frozen=True, kw_only=True):
    """The output of a model that does not generate, and how its inputs are prepared.

    A family sets at most `modes` and `scores`. Core then applies the checkpoint's sentence-transformers files.
    """

    modes: tuple[PoolingMode, ...] = ("mean",)
    """The reductions, whose results are concatenated."""
    scores: bool = False
    """Whether this is a cross-encoder: `Model.logits` takes the pooled vectors in float32, and gives each one score."""
    normalize: bool = False
    """Whether an embedding is scaled to unit length."""
    sigmoid: bool = False
    """Whether a score goes through a sigmoid."""
    max_length: int | None = None
    """The longest input that the publisher intends, in tokens, which is the default context length."""
    lowercase: bool = False
    """Whether texts are put in lower case before they are tokenized."""
    prompts: dict[str, str] = {}
    """The texts that a request can have put before its inputs, by name."""
    default_prompt: str | None = None
    """The name of the prompt for a request that names none."""
