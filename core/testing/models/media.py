"""Prompts with images and audio for a tiny checkpoint, and their comparison with transformers' processors and model."""

import base64
import inspect
import json
from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

from core.api.models import Modality, Tower
from core.chat.conversation import Conversation
from core.plan import Plan
from core.testing.models.oracle import assert_matches
from core.text.frontend import Frontend, Prompt, TextSettings
from core.text.generation import Output

SAMPLE_RATE = 16_000
PROCESSOR_KEYS: dict[Modality, str] = {"image": "image_processor_type", "audio": "feature_extractor_type"}
"""The key of `preprocessor_config.json` that names transformers' processor for each modality."""
_FIRST_CHARACTER = 0x4E00


def picture(seed: int, size: tuple[int, int] = (50, 30)) -> Any:
    """Return a PIL image of noise. `size` is its width and height."""
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def sound(seed: int, seconds: float = 0.5) -> Any:
    """Return mono samples of noise."""
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(SAMPLE_RATE * seconds)).astype(np.float32)


def image_file(image: Any, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def audio_file(samples: Any, rate: int = SAMPLE_RATE, kind: str = "WAV") -> bytes:
    import soundfile

    soundfile.write(file := BytesIO(), samples, rate, "FLOAT" if kind == "WAV" else None, format=kind)
    return file.getvalue()


def inline(data: bytes) -> str:
    return base64.b64encode(data).decode()


def user_message(*parts: Any) -> dict[str, Any]:
    """Build the user message that an OpenAI client would send for these texts, images and audio samples."""

    def content(part: Any) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, np.ndarray):
            return {"type": "input_audio", "input_audio": {"data": inline(audio_file(part)), "format": "wav"}}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{inline(image_file(part))}"}}

    return {"role": "user", "content": list(map(content, parts))}


def spelled(tokens: Sequence[int]) -> str:
    """Return the text that a `MediaOracle`'s tokenizer turns into these tokens."""
    return "".join("\n" if token == ord("\n") else chr(_FIRST_CHARACTER + token) for token in tokens)


class MediaOracle:
    """Gives a tiny checkpoint a tokenizer and a chat template with its towers' placeholders, and checks its outputs.

    A message is a sequence of parts: texts from `spelled`, images from `picture` and clips from `sound`.
    """

    def __init__(self, folder: Path, model: Any, towers: Sequence[Tower]) -> None:
        self._folder, self._model = folder, model
        self._placeholders = [tower.token for tower in towers]
        self._settings = json.loads((folder / "preprocessor_config.json").read_text())
        size = model.config.get_text_config().vocab_size
        pieces = {spelled([token]): token for token in range(size)}
        backend = Tokenizer(models.BPE(pieces, []))
        backend.add_tokens(list(pieces))  # Added tokens survive a tokenizer class that has its own pre-tokenizer.
        # The opening and the closing token come from the chat template, unless the tower's own template has them.
        marks = {each.kind: spelled([each.opening_token, each.token, each.closing_token]) for each in towers}
        marks |= {each.kind: spelled([each.token]) for each in towers if "{opening}" in each.template}
        template = f"{{% set marks = {marks} %}}"
        template += "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        template += "{% for part in m.content %}{{ part.text or marks[part.type] }}{% endfor %}{% endif %}{% endfor %}"
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)

    def prompt(self, plan: Plan, parts: Sequence[Any]) -> Prompt:
        """Return core's prompt for one message."""
        conversation = msgspec.convert({"messages": [user_message(*parts)]}, Conversation)
        return Frontend(plan, TextSettings()).chat(conversation)[0]

    def assert_matches(self, plan: Plan, parts: Sequence[Any], output: Output) -> None:
        """Compare the `greedy` output for one message with transformers', which also checks the token counts."""
        prompt, inputs = list(self.prompt(plan, parts).tokens), self.processed(parts)
        accepted = inspect.signature(self._model.forward).parameters

        def model(ids: torch.Tensor) -> Any:
            ids[0, -1] = 0  # Nothing is predicted from the last token, which may be a placeholder.
            kinds = {"mm_token_type_ids": torch.isin(ids, torch.tensor(self._placeholders)).int()}
            return self._model(ids, **{name: each for name, each in (inputs | kinds).items() if name in accepted})

        # A random model may generate a placeholder, which transformers would take for one of the inputs' own.
        last = next((n + 1 for n, token in enumerate(output.token_ids) if token in self._placeholders), None)
        assert_matches(
            model, prompt, replace(output, token_ids=output.token_ids[:last], logprobs=output.logprobs[:last])
        )

    def processed(self, parts: Sequence[Any]) -> dict[str, Any]:
        """Return what transformers' processors make of a message's images and audio."""
        inputs: dict[str, Any] = {}
        if images := [part for part in parts if not isinstance(part, str | np.ndarray)]:
            inputs |= self._processor("image", "Pil")(images, return_tensors="pt")
        if clips := [part for part in parts if isinstance(part, np.ndarray)]:
            inputs |= self._processor("audio", "")(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return inputs

    def _processor(self, kind: Modality, suffix: str) -> Any:
        """Load transformers' processor. Of an image processor's versions, core follows the one on PIL."""
        name = self._settings[PROCESSOR_KEYS[kind]].removesuffix("Fast") + suffix
        return getattr(transformers, name).from_pretrained(self._folder)
