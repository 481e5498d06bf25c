"""Resizes images for the vision tower of Qwen3-VL and Qwen3.5, as transformers' `Qwen2VLImageProcessor` does."""

import math

import numpy as np
from PIL.Image import Image

from core.api.models import Processed, RequestError, Tower
from core.models.qwen3_vl.tower import unpack

_MAX_ASPECT_RATIO = 200


class Resizer:
    """Resizes an image to a whole grid of tokens, as uint8 `[height, width, 3]`. The encoder normalizes it."""

    def __init__(self, tower: Tower) -> None:
        shape, self._settings = unpack(tower)
        self._side = shape.patch * shape.merge
        """The side of the square of pixels that one token covers."""

    def count_tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def __call__(self, image: Image) -> Processed:
        columns, rows = self._grid(*image.size)
        resized = image.resize((columns * self._side, rows * self._side), self._settings.resample)
        return Processed(np.asarray(resized), rows * columns, columns)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of tokens that come nearest to an image's size, within the limits on pixels."""
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise RequestError(f"it is {width} x {height}, and the limit on the aspect ratio is {_MAX_ASPECT_RATIO}")
        side, least, most = self._side, self._settings.min_pixels, self._settings.max_pixels
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > most:
            shrink = math.sqrt(width * height / most)
            return max(math.floor(width / shrink / side), 1), max(math.floor(height / shrink / side), 1)
        if columns * rows * side**2 < least:
            grow = math.sqrt(least / (width * height))
            return math.ceil(width * grow / side), math.ceil(height * grow / side)
        return columns, rows
