"""Builds a transformers model with no memory for its weights, from the installed library's code alone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from core.models.fallback.graph import TRACED_DTYPE, UnsupportedError
from core.models.fallback.tracing import hooks

_WITHHELD = frozenset(
    {"auto_map", "quantization_config", "dtype", "torch_dtype"}
    | {f"{lead}{kind}_implementation" for lead in ("", "_") for kind in ("attn", "experts")}
)
"""The config's keys that transformers does not get to see. Core decides these, and they can name code to download."""
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "max_sequence_length")
_UNSTATED_CONTEXT = 2048


@contextmanager
def contained() -> Iterator[None]:
    """Keep transformers from downloading kernels, and from logging advice that is meant for its own users."""
    verbosity, kernels = transformers.logging.get_verbosity(), os.environ.get("USE_HUB_KERNELS")
    transformers.logging.set_verbosity_error()
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        os.environ.pop("USE_HUB_KERNELS")
        os.environ.update({} if kernels is None else {"USE_HUB_KERNELS": kernels})


def build_skeleton(architecture: str, values: dict[str, Any]) -> Any:
    """Return the model with its weights on the meta device, and the buffers that no checkpoint holds on the CPU."""
    model_class = getattr(transformers, architecture, None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.GenerationMixin)):
        raise UnsupportedError("it does not generate text")
    try:
        model = _build(model_class, values)
    except Exception as error:
        if isinstance(error, KeyError) and error.args == (hooks.NAME,):
            raise UnsupportedError("its attention bypasses transformers' attention hook") from error
        raise UnsupportedError(f"transformers cannot build it from this config: {summary(error)}") from error
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    return model


def max_context(model: Any) -> int:
    """Return the number of positions that the model covers, with any that its RoPE scaling adds."""
    config = model.config.get_text_config()
    stated = next((value for key in _CONTEXT_KEYS if (value := getattr(config, key, None) or 0) > 0), _UNSTATED_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(stated, int(rope.get("original_max_position_embeddings", stated) * rope["factor"]))
    return int(stated)


def summary(error: Exception) -> str:
    """Return an exception as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _build(model_class: Any, values: dict[str, Any]) -> Any:
    hooks.register()
    known = values.get("model_type") in transformers.CONFIG_MAPPING
    config = (transformers.CONFIG_MAPPING[values["model_type"]] if known else model_class.config_class).from_dict(
        values
    )
    for key, sub_class in config.sub_configs.items():  # The class may be only the decoder of a larger model.
        config = getattr(config, key) if sub_class is model_class.config_class else config
    with torch.device("meta"):
        model = model_class._from_config(
            config, dtype=TRACED_DTYPE, attn_implementation=hooks.NAME, experts_implementation=hooks.NAME
        )
    # As `from_pretrained` does: give these buffers memory, and let the model's own initialization fill them.
    # They are filled in float32, since the activations' dtype is not yet known.
    for name, buffer in list(model.named_non_persistent_buffers()):
        owner, _, attribute = name.rpartition(".")
        filled: Any = torch.zeros_like(
            buffer, device="cpu", dtype=torch.float32 if buffer.dtype == TRACED_DTYPE else None
        )
        model.get_submodule(owner)._buffers[attribute], filled.traced_dtype = filled, buffer.dtype
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.initialize_weights()
    model.tie_weights()
    return model.eval()


def for_transformers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without the keys that are withheld from transformers."""
    return {
        key: for_transformers(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in _WITHHELD
    }
