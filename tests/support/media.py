"""A tiny Gemma 3n with its tokenizer and processor."""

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
