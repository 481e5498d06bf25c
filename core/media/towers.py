"""Gemma 3n's vision and audio encoders (towers), run through transformers. They are replicated on every rank."""

import copy
from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from core.api import BuildContext
from core.api.models import Modality, ModelDescription, Tower
from core.checkpoint.loader import Fill
from core.errors import CheckpointError, CoreError
from core.media.formats import FRAMES_PER_SECOND, IMAGE_SIDE, MAX_SECONDS, MEL_BINS


class TowerEmbedding(Protocol):
    """The part of the text model that projects one encoder's outputs into its embedding space."""

    of_tokens: Tensor
    """The embeddings of the modality's own token ids."""

    def of_features(self, features: Tensor) -> Tensor: ...


class Encoder(ABC):
    """The base class of the vision and audio encoders.

    An encoder is built without weights, so that a broken library is detected before any weights load.
    """

    section: str
    """The section of the model's config that describes this encoder."""
    largest_input: int
    """The maximum size of one input, in bytes."""

    def __init__(self, tower: Tower, model: ModelDescription, context: BuildContext) -> None:
        import transformers  # Imported late: it takes seconds, and the engine needs it for nothing else.
        from transformers.initialization import no_init_weights

        self.tower = tower
        self._context = context
        try:
            config = getattr(transformers.Gemma3nConfig.from_dict(copy.deepcopy(model.config)), self.section)
            with no_init_weights():
                self._module: Any = transformers.AutoModel.from_config(config, dtype=context.dtype)
        except Exception as error:
            raise CoreError(f"the {tower.kind} tower cannot be built: {error}; drop --enable-multimodal") from error
        self._module.eval().to(context.device)

    def load(self, fill: Fill) -> None:
        for name, tensor in self._module.state_dict().items():
            try:
                fill([self.tower.prefix + name], tensor)
            except (StopIteration, RuntimeError) as error:
                wanted = f"{self.tower.prefix}{name} of shape {list(tensor.shape)}"
                raise CheckpointError(f"the weight files lack {wanted}, for the {self.tower.kind} tower") from error

    @abstractmethod
    def __call__(self, data: Tensor, embedding: TowerEmbedding) -> Tensor:
        """Encode the bytes of one `Media.data`, on the device, into embeddings of shape `[tower.tokens, hidden]`."""


class ImageEncoder(Encoder):
    """Gemma 3n's vision encoder."""

    section, largest_input = "vision_config", IMAGE_SIDE**2 * 3

    def __call__(self, data: Tensor, embedding: TowerEmbedding) -> Tensor:
        pixels = (data.view(1, IMAGE_SIDE, IMAGE_SIDE, 3).permute(0, 3, 1, 2) / 255).to(self._context.dtype)
        grid = self._module(pixel_values=pixels.contiguous(), do_pooling=False).last_hidden_state
        features = grid.reshape(-1, self.tower.tokens).T
        return embedding.of_features(features * features.shape[1] ** 0.5)


class AudioEncoder(Encoder):
    """Gemma 3n's audio encoder."""

    section, largest_input = "audio_config", MAX_SECONDS * FRAMES_PER_SECOND * MEL_BINS * 4

    def __call__(self, data: Tensor, embedding: TowerEmbedding) -> Tensor:
        frames = data.view(torch.float32).view(1, -1, MEL_BINS).to(self._context.dtype)
        is_padding = frames.new_zeros(frames.shape[:2], dtype=torch.bool)
        encoded = embedding.of_features(self._module(frames, is_padding).last_hidden_state[0, : self.tower.tokens])
        # Pad with the embedding of the audio vocabulary's last token, which stands for silence.
        return torch.cat([encoded, embedding.of_tokens[-1].expand(self.tower.tokens - len(encoded), -1)])


ENCODERS: dict[Modality, type[Encoder]] = {"image": ImageEncoder, "audio": AudioEncoder}
