"""Tiny targets with draft models."""

from core.testing.drafts.pairs import CHAIN, HIDDEN, PAIRS, TREE, VOCAB, eagle, mtp, ngram, prompt

__all__ = ["CHAIN", "HIDDEN", "PAIRS", "TREE", "VOCAB", "eagle", "mtp", "ngram", "prompt"]
