"""Decoding of image and audio files: the variants that are accepted, and those that are refused."""

import base64
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from core.api.models import Config
from core.errors import RequestError
from core.media import image
from core.media.attachments import MAX_BYTES, Attachment, MediaReader
from core.messages import Media
from core.models.gemma.description import describe_towers
from core.testing.models.families import COMMON, FAMILIES
from core.testing.models.media import audio_file, image_file, inline, picture, sound
from core.text.frontend import Prompt

audio = pytest.importorskip("core.media.audio")
PNG = image_file(picture(0))
GEMMA = FAMILIES["gemma3n-with-towers"] | {"architectures": ["Gemma3nForConditionalGeneration"]}
IMAGES, SOUNDS = describe_towers(Config(GEMMA | {"text_config": COMMON | GEMMA["text_config"]}), Config({}), ())


def read(*sources):
    towers = [replace(IMAGES, tokens=4, token=1, opening_token=2, closing_token=3)]
    reader = MediaReader(SimpleNamespace(towers=towers, model=SimpleNamespace(towers=towers), context_length=40))
    attachments = [Attachment("image", source) for source in sources]
    return reader.encode("\1" * len(sources), attachments, lambda text: list(map(ord, text)), chr)[1]


def pixels(data):
    return image.Reader(IMAGES).read(data).data.astype(int)


def spectrogram(data):
    return audio.Reader(SOUNDS).read(data).data


def test_base64_is_taken_however_it_is_written():
    plain = inline(PNG + b"\0" * (1 - len(PNG) % 3 + 3))
    assert plain.endswith("==") and "+" in plain
    spellings = [
        plain,
        f" DATA:image/jpeg;charset=utf-8;base64,{plain}\n",
        plain.rstrip("="),
        plain.replace("+", "%2B"),
        base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(PNG).decode(),
    ]
    assert {each.data for each in read(*spellings)} == {pixels(PNG).astype(np.uint8).tobytes()}


def test_a_path_or_a_url_is_not_opened(tmp_path):
    (path := tmp_path / "real.png").write_bytes(PNG)
    for source in (str(path), path.as_uri(), "https://example.invalid/real.png"):
        with pytest.raises(RequestError, match=r"attachment 2 \(image\): it must be inline"):
            read(inline(PNG), source)


def test_limits_hold_before_anything_is_decoded():
    with pytest.raises(RequestError, match="limit of 20 MiB"):
        read("?" * (MAX_BYTES * 4 // 3 + 4))
    with pytest.raises(RequestError, match="context length is 40 tokens, but the attachments take 44"):
        read(*"?" * 11)
    with pytest.raises(RequestError, match="the limit is 64"):
        read(*"?" * 65)
    for side in (9000, 90_000):
        header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
        with pytest.raises(RequestError, match="67,108,864 pixels"):
            pixels(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


@pytest.mark.parametrize(
    ("data", "complaint"),
    [(b"", "none of PNG"), (image_file(picture(0), "TIFF"), "none of PNG"), (PNG[:200], "cannot be decoded")],
    ids=["empty", "tiff", "truncated"],
)
def test_a_bad_image_is_refused(data, complaint):
    with pytest.raises(RequestError, match=complaint):
        pixels(data)


def test_an_image_is_seen_as_a_viewer_shows_it():
    exif = Image.Exif()
    exif[0x0112] = 3  # The camera was upside down.
    assert (pixels(image_file(picture(0).rotate(180), exif=exif)) == pixels(PNG)).all()
    assert (pixels(image_file(Image.new("RGBA", (4, 4)))) == 255).all()
    assert (pixels(image_file(Image.new("I;16", (4, 4), 100 * 257))) == 100).all()
    for kind in ("JPEG", "WEBP", "GIF", "BMP"):
        assert abs(pixels(image_file(Image.new("RGB", (9, 9), (200, 90, 30)), kind)) - (200, 90, 30)).max() < 5


@pytest.mark.parametrize(("rate", "kind"), [(44_100, "WAV"), (8000, "FLAC"), (48_000, "MP3"), (22_050, "OGG")])
def test_a_stereo_tone_sounds_the_same_at_any_rate(rate, kind):
    def tone(rate):
        return 0.3 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate)

    expected = spectrogram(audio_file(tone(16_000)))[50]
    heard = spectrogram(audio_file(np.stack([2 * tone(rate), 0 * tone(rate)], axis=1), rate, kind))[50]
    assert heard.argmax() == expected.argmax()
    assert heard.max() == pytest.approx(expected.max(), abs=0.1)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: audio_file(np.zeros(3001), 100), "limit of 30 seconds"),
        (lambda: audio_file(sound(0, 0.032)), "more than 0.032 seconds"),
        (lambda: audio_file(np.zeros(1), 48_000), "more than 0.032 seconds"),
        (lambda: audio_file(np.zeros((900, 9))), "9 channels"),
        (lambda: audio_file(sound(0) * np.inf), "not finite"),
        (lambda: audio_file(sound(0))[:20], "cannot be decoded"),
        (lambda: PNG, "none of WAV"),
    ],
)
def test_bad_audio_is_refused(make, complaint):
    with pytest.raises(RequestError, match=complaint):
        spectrogram(make())


@pytest.mark.parametrize(("length", "kept", "images"), [(9, 9, 2), (7, 5, 1), (2, 1, 0)])
def test_truncation_never_splits_an_image(length, kept, images):
    media = Media("image", 1, 3, b"", b""), Media("image", 5, 9, b"", b"")
    assert Prompt(list(range(10)), media).cut(length) == Prompt(list(range(kept)), media[:images])
