"""From an image file's bytes to the pixels that Gemma 3n's tower takes."""

from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from core.errors import RequestError
from core.media.formats import IMAGE_SIDE

# Pillow knows dozens more, and runs other programs for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MOST_PIXELS = 2**26


def prepare(data: bytes) -> bytes:
    """Of an animation, the first frame."""
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise RequestError(f"it is {image.width} x {image.height}, and the limit is {MOST_PIXELS:,} pixels")
            upright = _in_rgb(ImageOps.exif_transpose(image))
            return upright.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BILINEAR).tobytes()
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"it is over the limit of {MOST_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise RequestError(f"it is none of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise RequestError(f"it cannot be decoded: {error}") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Grey in 16 bits, which `convert` would clip.
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:  # What lies under transparent pixels is often black, as is the drawing.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
