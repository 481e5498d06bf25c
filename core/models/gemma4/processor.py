"""Resizes images for Gemma 4's vision tower, as transformers' `Gemma4ImageProcessor` does."""

import math

import numpy as np
from PIL.Image import Image

from core.api.models import Processed, Tower
from core.models.gemma4.tower import unpack


class Resizer:
    """Scales an image to the largest grid of tokens within the tower's budget, as uint8 `[height, width, 3]`."""

    def __init__(self, tower: Tower) -> None:
        shape = unpack(tower)
        self._budget, self._resample = tower.tokens, shape.resample
        self._side = shape.patch * shape.pool
        """The side of the square of pixels that one token covers."""

    def count_tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def __call__(self, image: Image) -> Processed:
        columns, rows = self._grid(*image.size)
        resized = image.resize((columns * self._side, rows * self._side), self._resample)
        return Processed(np.asarray(resized), rows * columns)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of tokens. An image too narrow for one row or column gets one all the same."""
        scale = math.sqrt(self._budget * self._side**2 / (width * height))
        columns, rows = (math.floor(scale * size / self._side) for size in (width, height))
        return min(max(columns, 1), self._budget), min(max(rows, 1), self._budget)
