"""Gives a tiny Qwen3-VL or Qwen3.5 a tokenizer and an image processor, and checks outputs against transformers."""

import json
from unittest.mock import patch

import msgspec
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from core.chat.conversation import Conversation
from core.models.qwen3_vl.tiny import PREPROCESSOR
from core.testing.models import assert_matches, edit_config
from core.testing.models.media import user_message
from core.text.frontend import Frontend, TextSettings

TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '[vision_start][image][vision_end]' }}{% endfor %}{% endif %}"
    "{% endfor %}"
)


def write_preprocessor(folder, settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


class QwenVision:
    """Texts are written in the digits 0 to 8, which are their own token ids. The last three ids mark images."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        size = model.config.text_config.vocab_size
        self.marks = dict(zip(("vision_start", "image", "vision_end"), range(size - 3, size), strict=True))
        edit_config(folder, **{f"{name}_token_id": token for name, token in self.marks.items()})
        pieces = {chr(ord("0") + token): token for token in range(size - 3)}
        backend = Tokenizer(models.BPE(pieces | {f"[{name}]": token for name, token in self.marks.items()}, []))
        backend.decoder = decoders.Fuse()
        specials = {f"{name}_token": f"[{name}]" for name in self.marks}
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, extra_special_tokens=specials, chat_template=TEMPLATE
        ).save_pretrained(folder)
        write_preprocessor(folder, PREPROCESSOR)

    def encode(self, plan, *parts):
        conversation = msgspec.convert({"messages": [user_message(*parts)]}, Conversation)
        return Frontend(plan, TextSettings()).chat(conversation)[0]

    def oracle(self, *parts):
        """Return transformers' prompt for one message, and its model as a function of that prompt and a reply."""
        images = [part for part in parts if not isinstance(part, str)]
        if not images:
            return list(map(int, "".join(parts))), self.model
        # Where torchvision is installed, transformers would resize with it, which rounds some pixels differently.
        processor = transformers.AutoImageProcessor.from_pretrained(self.folder, backend="pil")
        inputs = processor(images, return_tensors="pt")
        counts, (start, image, end) = iter(inputs["image_grid_thw"].prod(1) // 4), self.marks.values()
        prompt = []
        for part in parts:
            prompt += map(int, part) if isinstance(part, str) else [start, *[image] * int(next(counts)), end]

        def model(ids):
            # A random model may generate the placeholder, which transformers would take for one more of the image's.
            is_image = (ids == image) & (torch.arange(ids.shape[1]) < len(prompt))
            with patch.object(self.model.model, "get_placeholder_mask", return_value=(is_image[..., None], None)):
                return self.model(ids, mm_token_type_ids=is_image.int(), **inputs)

        return prompt, model

    def assert_matches(self, parts, output):
        prompt, model = self.oracle(*parts)
        assert_matches(model, prompt, output)
