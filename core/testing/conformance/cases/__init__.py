"""Case generation: which needs a backend is tested on, given its offers and this machine."""
