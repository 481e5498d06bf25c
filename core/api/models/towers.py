"""Vision and audio encoders (towers): how a family describes one, and the two objects that run it.

Core decodes a request's file. In the HTTP process, the tower's processor turns that into an array. In the engine, its
encoder turns the array into embeddings, which the model receives as `Batch.replacements`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from core.api.models.rope import Rope

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor

Modality = Literal["image", "audio"]
"""A kind of input other than text."""


class MRope(Struct, frozen=True):
    """Multimodal RoPE (M-RoPE), in which an image's tokens have a time, a row and a column for their position.

    All three count from the position at which the image begins, and the text after it resumes one past the largest.
    Text has all three equal, which is plain RoPE. Every attention site must be built with `Builder.attention`.
    """

    rope: Rope
    """The RoPE of every attention site of the model."""
    axes: tuple[int, ...]
    """For each of its frequencies, what that one turns with: 0 for the time, 1 for the row and 2 for the column."""


class Tower(Struct, frozen=True, kw_only=True):
    """A vision or audio encoder. It has no sites: every rank holds all of it, unquantized."""

    kind: Modality
    processor: str
    """The `module:attribute` that makes the `ImageProcessor` or `AudioProcessor` from this `Tower`."""
    encoder: str
    """The `module:attribute` that makes the `Encoder` from `(tower, config, context)`."""
    options: dict[str, Any] = {}
    """The family's own settings for those two, as JSON values."""
    prefix: str
    """The prefix of the encoder's tensor names in the checkpoint."""
    tensors: dict[str, tuple[int, ...]] = {}
    """The shape of each tensor, by its name after `prefix`. Any that is not listed is checked only as it loads."""
    published_parameters: int
    """The published encoder's parameter count, assumed when there are no safetensors headers to read."""
    activations: int = 0
    """The most values that the encoder holds at once, for each token that it returns. The plan reserves them."""
    libraries: tuple[str, ...]
    tokens: int
    """The prompt positions of one input, or the most that one can have if `tokens_vary`."""
    tokens_vary: bool = False
    """Whether the positions of an image depend on its size."""
    token: int
    """The placeholder that the chat template writes for an input. Core repeats it for each position."""
    opening_token: int
    closing_token: int
    template: str = "{token}"
    """The text that replaces the placeholder before tokenizing. It may also name `{opening}` and `{closing}`."""
    mrope: MRope | None = None
    """How RoPE places an image's tokens, if not one after another as it does text."""
    deepstack_layers: int = 0
    """How many of the first decoder layers read `Batch.replacements`. They all stay in the first pipeline stage."""


@dataclass(frozen=True, slots=True)
class Processed:
    """A processor's result for one image or audio clip."""

    data: NDArray[Any]
    """The encoder's input. It is copied to every rank, so keep it small: pixels are best left as uint8."""
    tokens: int
    """How many embeddings the encoder will return for it."""
    columns: int = 0
    """For a tower with M-RoPE, the width of the grid that those tokens fill row by row."""


class ImageProcessor(Protocol):
    """Prepares images for an encoder. Either method may raise `RequestError`, and run in several threads at once."""

    def count_tokens(self, width: int, height: int, /) -> int:
        """Return the tokens of an image of this size. Core asks before decoding, to refuse a request early."""

    def __call__(self, image: Image, /) -> Processed:
        """Prepare an upright RGB image."""


class AudioProcessor(Protocol):
    """Prepares audio clips for an encoder. It may raise `RequestError`, and run in several threads at once."""

    sample_rate: int
    max_seconds: int

    def __call__(self, samples: NDArray[Any], /) -> Processed:
        """Prepare mono samples, which core has resampled to `sample_rate`."""


class Encoder(Protocol):
    """A tower's network. It is made before any weights load, and runs outside CUDA graphs, on one input at a time."""

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The tensors on the device that core is to fill from the checkpoint, by their names after `Tower.prefix`."""

    def largest_input(self, tokens: int, /) -> Processed:
        """Return the costliest input of at most `tokens` tokens, on which warm-up measures the memory of a step."""

    def __call__(self, data: Tensor, model: Any, /) -> Tensor:
        """Encode one `Processed.data` as `[tokens, features]`. `model` is what the family's factory returned."""
