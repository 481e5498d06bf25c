"""Test a speculative worker: tiny targets, each with a draft model and a plain torch reference for that draft.

The `speculative_pair` fixture writes each of `PAIRS` once for a whole session.
"""

from core.testing.drafts.capturing import AsIfCapturing
from core.testing.drafts.pairs import CHAIN, PAIRS, TREE, Pair, eagle, eagle3, mtp, ngram, prompt
from core.testing.drafts.references import HIDDEN, VOCAB, ReferenceDraft

__all__ = [
    "CHAIN",
    "HIDDEN",
    "PAIRS",
    "TREE",
    "VOCAB",
    "AsIfCapturing",
    "Pair",
    "ReferenceDraft",
    "eagle",
    "eagle3",
    "mtp",
    "ngram",
    "prompt",
]
