"""Muse Glimmer, for text only."""
