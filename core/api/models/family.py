"""The declarations of model families and draft models, which the plugin hooks return."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core.api.models.config import Config
from core.api.models.description import ModelDescription
from core.api.models.towers import Tower


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFamily:
    """The declaration of a family of models. Return it from the `core_model_families` hook."""

    name: str
    """The name that `core plugins` and `core verify` use for the family."""
    architectures: Sequence[str]
    """The values of `architectures` in `config.json` that the family serves, such as `LlamaForCausalLM`."""
    describe: Callable[[Config, Collection[str]], ModelDescription]
    """Called as `describe(config, on_disk)` during planning, so it must not import torch.

    `on_disk` has the checkpoint's tensor names, or none if there are no weight files. For a config that the family
    cannot serve correctly, raise `config.error(...)`: the plan is then refused with that message.
    """
    tiny_configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The configs, by name, of the tiny random models on which `core verify` compares the family with transformers.

    Each has a `model_type`, and overrides these defaults: a vocabulary of 260, 2 layers, a hidden size of 64, an
    intermediate size of 96, 4 query heads, 2 KV heads and 256 positions. Give one for each branch of the family's code.
    An encoder's config also names its `architectures`, which ends in `Model`, `ForMaskedLM` or
    `ForSequenceClassification`.
    To have a model's towers checked, add the contents of its `preprocessor_config.json` as `preprocessor_config`.
    """
    fallback: Callable[[str], bool] | None = None
    """Makes this a fallback, which may serve any architecture for which `fallback(architecture)` is true.

    It is used where no family lists the architecture. Its `describe` must be a module's function, and may import torch:
    core calls it in a subprocess, and caches the description.
    """
    describe_towers: Callable[[Config, Config, Collection[str]], Sequence[Tower]] | None = None
    """Called as `describe_towers(config, preprocessor, on_disk)`, like `describe`, for a model's image or audio input.

    `preprocessor` is the checkpoint's `preprocessor_config.json`, if it has one, with any `min_pixels` and `max_pixels`
    of `--mm-process-config`. An error that is raised here refuses only `--enable-multimodal`. List the towers' prefixes
    in the description's `unused_prefixes`.
    """
    pipelined: bool = False
    """Whether the family supports `--pp-size`. Its factory must then build only the layers in `Builder.layers`.

    The names of layer N's plain tensors must contain `layers.N.`. `x` and the carried tensors must have a row for each
    token, and keep the shapes and dtypes that `Model.embed` gives them.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftFamily:
    """The declaration of a family of draft models. Return it from the `core_draft_families` hook.

    It says how a draft's network is stored and built. A `SpeculativeBackend` that offers its kind then runs it.
    """

    name: str
    """The name that `core plugins` uses for the family."""
    architectures: Sequence[str]
    """The values of `architectures` in the `config.json` of the checkpoints that hold these drafts."""
    kinds: Mapping[str, str]
    """Each `draft_kind` that `describe` can return, with a phrase for messages, such as `an EAGLE3 draft`."""
    describe: Callable[[Config, Collection[str], ModelDescription], ModelDescription]
    """Called as `describe(config, on_disk, target)`, like `ModelFamily.describe` but with the target's description.

    The result's `draft_kind` must be one of `kinds`. Its factory is called with `(config, builder, target)`, where
    `target` is the target's `Model`, and returns a `DraftNetwork` or, with a `block_size`, a `BlockDraftNetwork`.
    """
    prefix_in_target: Callable[[Config], str | None] | None = None
    """Set this if the draft is stored in the target's own checkpoint, as an MTP layer is.

    Given the target's config, it returns the prefix of the draft's tensor names, or None if the target has no draft.
    """
    tiny_configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By kind, the config of a tiny separate draft, with which `core verify` runs the workers that offer that kind.

    The target is a Llama with 2 layers and a hidden size of 64. Core adds `vocab_size`, which is at least 16, and
    `max_position_embeddings`.
    """
