"""Decodes image files for a tower's processor."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pkgutil import resolve_name

from PIL import Image, ImageOps, UnidentifiedImageError

from core.api.models import ImageProcessor, Processed, Tower
from core.errors import RequestError

# The accepted formats. Pillow supports dozens more, and runs external programs for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26


class Reader:
    """Reads images, or the first frames of animations. Its methods raise `RequestError`."""

    def __init__(self, tower: Tower) -> None:
        self._processor: ImageProcessor = resolve_name(tower.processor)(tower)

    def count_tokens(self, file: bytes) -> int:
        """Return the tokens that an image will take, from its header alone."""
        with _opened(file) as image:
            width, height = image.size
        return self._processor.count_tokens(width, height)

    def read(self, file: bytes) -> Processed:
        """Decode an image as a viewer would show it, and process it."""
        with _opened(file) as image:
            upright = _in_rgb(ImageOps.exif_transpose(image))
        return self._processor(upright)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    """Open an image without decoding it, and turn whatever the block raises into a `RequestError`."""
    try:
        with Image.open(BytesIO(file), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RequestError(f"it is {image.width} x {image.height}, and the limit is {MAX_PIXELS:,} pixels")
            yield image
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise RequestError(f"it is none of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders raises its own exception types.
        raise RequestError(f"it cannot be decoded: {error}") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit greyscale, which `convert` would clip.
        image = image.point(lambda value: value / 257)
    # Composite onto white: transparent pixels are often black underneath, like the drawing itself.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
