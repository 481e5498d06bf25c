"""Gemma 3n's vision and audio encoders, run through transformers."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import BuildContext
from core.api.models import Config, Processed, Tower
from core.models.gemma.nano import Gemma3n
from core.models.gemma.processors import FRAMES_PER_SECOND, IMAGE_SIDE, MAX_SECONDS, MEL_BINS


class _Encoder:
    """A module of transformers, built without weights."""

    section: str
    """The section of the model's config that describes the module."""

    def __init__(self, tower: Tower, config: Config, context: BuildContext) -> None:
        import transformers  # Imported late: it takes seconds, and the engine needs it for nothing else.
        from transformers.initialization import no_init_weights

        self._tokens, self._dtype = tower.tokens, context.dtype
        own = getattr(transformers.Gemma3nConfig.from_dict(copy.deepcopy(dict(config.values))), self.section)
        with no_init_weights():
            self._module: Any = transformers.AutoModel.from_config(own, dtype=context.dtype)
        self.weights: dict[str, Tensor] = self._module.eval().to(context.device).state_dict()


class ImageEncoder(_Encoder):
    """Gemma 3n's vision encoder."""

    section = "vision_config"

    def largest_input(self, tokens: int) -> Processed:
        return Processed(np.zeros((IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8), self._tokens)

    def __call__(self, data: Tensor, model: Gemma3n) -> Tensor:
        pixels = (data[None].permute(0, 3, 1, 2) / 255).to(self._dtype)
        grid = self._module(pixel_values=pixels.contiguous(), do_pooling=False).last_hidden_state
        features = grid.reshape(-1, self._tokens).T
        return model.tower_embeddings["image"].of_features(features * features.shape[1] ** 0.5)


class AudioEncoder(_Encoder):
    """Gemma 3n's audio encoder."""

    section = "audio_config"

    def largest_input(self, tokens: int) -> Processed:
        return Processed(np.zeros((MAX_SECONDS * FRAMES_PER_SECOND, MEL_BINS), np.float32), self._tokens)

    def __call__(self, data: Tensor, model: Gemma3n) -> Tensor:
        frames, embedding = data[None].to(self._dtype), model.tower_embeddings["audio"]
        is_padding = frames.new_zeros(frames.shape[:2], dtype=torch.bool)
        encoded = embedding.of_features(self._module(frames, is_padding).last_hidden_state[0, : self._tokens])
        # Pad with the embedding of the audio vocabulary's last token, which stands for silence.
        return torch.cat([encoded, embedding.of_tokens[-1].expand(self._tokens - len(encoded), -1)])
