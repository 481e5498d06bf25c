"""Building blocks for Triton backends. These modules import Triton, so a declaration must not import them."""
