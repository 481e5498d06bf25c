"""Random image and audio files, and a tiny Gemma 3n with its tokenizer and processor."""

import base64
from io import BytesIO

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from core.models.gemma.tiny import GEMMA3N_TOWERS
from core.testing.models import write_checkpoint
from core.testing.models.families import VOCAB

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text | trim if part.type == 'text' else '[' + part.type + ']' }}{% endfor %}"
    "{% endif %}{% endfor %}<model>"
)


def picture(seed, size=(50, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def sound(seed, seconds=0.5):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(16_000 * seconds)).astype(np.float32)


def image_file(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def audio_file(samples, rate=16_000, kind="WAV"):
    import soundfile

    soundfile.write(file := BytesIO(), samples, rate, "FLOAT" if kind == "WAV" else None, format=kind)
    return file.getvalue()


def inline(data):
    return base64.b64encode(data).decode()


def user_message(*parts):
    """Build the user message that an OpenAI client would send for these texts, images and audio samples."""

    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, Image.Image):
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{inline(image_file(part))}"}}
        return {"type": "input_audio", "input_audio": {"data": inline(audio_file(part)), "format": "wav"}}

    return {"role": "user", "content": list(map(content, parts))}


class Multimodal:
    def __init__(self, folder, **changes):
        self.folder, self.model = folder, write_checkpoint(folder, "gemma3n-with-towers", **changes)
        names = {f"{name}_token": f"[{name}]" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}
        pieces = {token: chr(token) for token in range(VOCAB)}
        pieces |= {GEMMA3N_TOWERS[f"{name}_id"]: text for name, text in names.items()}
        backend = Tokenizer(models.BPE({piece: token for token, piece in pieces.items()}, []))
        backend.decoder = decoders.Fuse()
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, extra_special_tokens=names, chat_template=TEMPLATE
        )
        self.tokenizer.save_pretrained(folder)
        self.processor = transformers.Gemma3nProcessor(
            transformers.Gemma3nAudioFeatureExtractor(),
            transformers.SiglipImageProcessorPil(size={"height": 768, "width": 768}, resample=2, do_normalize=False),
            self.tokenizer,
            audio_seq_length=self.model.config.audio_soft_tokens_per_image,
            image_seq_length=self.model.config.vision_soft_tokens_per_image,
        )

    def processed(self, *parts):
        """Return transformers' prompt for one user message, and the other inputs that its model takes."""
        images = [part for part in parts if isinstance(part, Image.Image)]
        clips = [part for part in parts if isinstance(part, np.ndarray)]
        kinds = ["text" if isinstance(p, str) else "image" if isinstance(p, Image.Image) else "audio" for p in parts]
        content = [{"type": kind, "text": part} for kind, part in zip(kinds, parts, strict=True)]
        text = self.tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        inputs = self.processor(text=text, images=images or None, audio=clips or None, return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {key: inputs[key] for key in inputs if "pixel" in key or "feat" in key}
