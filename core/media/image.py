"""Converts an image file to the pixels that Gemma 3n's vision encoder takes."""

from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from core.errors import RequestError
from core.media.formats import IMAGE_SIDE

# The accepted formats. Pillow supports dozens more, and runs external programs for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26


def prepare(data: bytes) -> bytes:
    """Decode an image, or an animation's first frame, and return its resized RGB pixels. Raises `RequestError`."""
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RequestError(f"it is {image.width} x {image.height}, and the limit is {MAX_PIXELS:,} pixels")
            upright = _in_rgb(ImageOps.exif_transpose(image))
            return upright.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BILINEAR).tobytes()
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
