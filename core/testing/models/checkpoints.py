"""Write and edit tiny checkpoints. transformers writes them, and every tensor is random."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from core.testing.models.families import COMMON, EOS, FAMILIES

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>{{ lead | default('') }}"


class _PatchEncoder(transformers.PreTrainedModel):
    """Replaces Gemma 3n's MobileNet vision encoder, which needs timm. Its input and output shapes are the same."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.patches = torch.nn.Conv2d(3, config.hidden_size, kernel_size=4, stride=192)

    def forward(self, pixel_values: torch.Tensor, **_: object) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=self.patches(pixel_values))


def without_timm() -> AbstractContextManager[object]:
    """Return a context in which transformers builds Gemma 3n with a one-layer vision encoder that needs no timm."""
    real: Any = transformers.AutoModel.from_config
    encoder: Any = _PatchEncoder

    def from_config(config: Any, **keywords: Any) -> Any:
        return (encoder._from_config if config.model_type == "gemma3n_vision" else real)(config, **keywords)

    return patch.object(transformers.AutoModel, "from_config", from_config)


def write_checkpoint(folder: Path, family: str | Mapping[str, Any], with_timm: bool = False, **changes: Any) -> Any:
    """Write a tiny model and its tokenizer to `folder`, and return the transformers model as the oracle.

    `family` is a key of `FAMILIES`, or a config like those of `ModelFamily.tiny_configs`, and `changes` overrides its
    fields. With `with_timm`, Gemma 3n gets its real vision encoder.
    """
    fields = {**(FAMILIES[family] if isinstance(family, str) else family), **changes}
    preprocessor = fields.pop("preprocessor_config", None)
    if "text_config" in fields:
        fields |= {"text_config": COMMON | fields["text_config"], "eos_token_id": EOS}
    else:
        fields = COMMON | fields
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    torch.manual_seed(0)
    is_causal_lm = "vision_config" not in fields and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
    with nullcontext() if with_timm else without_timm():
        model = auto.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(*_distribution(name, config.get_text_config()))
        elif name.endswith("tid2eid"):  # DeepSeek-V4's experts by token id, which start as expert 0 throughout.
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__]} | fields))
    if preprocessor:
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    write_tokenizer(folder)
    return model


def _distribution(name: str, text: Any) -> tuple[float, float]:
    """Return the mean and the spread of a tensor's random values. `text` is the text model's config."""
    spread = 1.2 * text.hidden_size**-0.5
    if name.endswith("A_log"):
        return -4.0, 0.5  # A recurrent state then lasts for many tokens, so a lost one shows in the output.
    if name.endswith("conv1d.weight") and "audio" not in name:
        return 0.0, 0.5
    if "modality_router" in name:
        return 0.0, spread * text.hidden_size  # Gemma 3n divides its routers' inputs by their width.
    if text.model_type == "gemma4_text" and name.endswith(("scale", "scalar")):
        return 1.0, spread
    if text.model_type == "gemma4_text" and name.endswith(("put_min", "put_max")):
        return -1.5 if name.endswith("min") else 1.5, spread  # The bounds of the vision tower's clipped linears.
    if text.model_type == "muse_glimmer_text" and name.endswith("_layernorm.weight"):
        return 0.0, spread
    adds_one = text.model_type.startswith(("gemma3_text", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
    adds_one = adds_one and ".visual." not in name
    return float("norm" in name and not adds_one), spread


def write_tokenizer(folder: Path) -> None:
    """Write a tokenizer with one token per byte, and EOS. The models have three more, as real ones pad theirs."""
    pieces = {piece: token for token, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(pieces, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)


def edit_config(folder: Path, **changes: Any) -> None:
    """Set top-level fields of a checkpoint's `config.json`."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Return every tensor in a checkpoint's safetensors files, by name."""
    return {name: tensor.clone() for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def write_tensors(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Replace a checkpoint's weights with these tensors."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(dict(tensors), folder / "model.safetensors", {"format": "pt"})


def bfloat16_model(config: dict[str, Any], device: str) -> Any:
    """Seed torch, and build a transformers model in bfloat16 with eager attention and experts, directly on `device`.

    It is the reference for a few layers at real widths.
    """
    torch.manual_seed(0)
    with torch.device(device):
        auto: Any = transformers.AutoModelForCausalLM
        return auto.from_config(
            transformers.AutoConfig.for_model(**json.loads(json.dumps(config))),
            dtype=torch.bfloat16,
            attn_implementation="eager",
            experts_implementation="eager",
        )
