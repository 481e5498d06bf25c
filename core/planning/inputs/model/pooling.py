"""Describes a checkpoint as an embedding model or a cross-encoder, from its sentence-transformers files."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from core.api.models import LM_HEAD, Config, Count, ModelDescription, Pooling, PoolingMode, Positive
from core.checkpoint.config import read_json, read_utf8
from core.checkpoint.source import locate
from core.errors import CheckpointError
from core.plan import Source

_MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_SETTINGS = "config_sentence_transformers.json"
_TOKENIZER = "tokenizer_config.json"
_OLD_MODE_KEYS: Mapping[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The switches with which sentence-transformers 5 and earlier chose modes, in the order of their concatenation."""


class _Module(msgspec.Struct):
    type: str
    path: str

    @property
    def name(self) -> str:
        """The name of the module's class, if that is one of sentence-transformers' own, or else its import path."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def with_causal_lm_architecture(values: dict[str, Any], served: Container[str]) -> dict[str, Any]:
    """Rename a decoder that was saved without its LM head, such as a `MistralModel`, to the class that has one."""
    named = Config(values).architecture
    whole = f"{named.removesuffix('Model')}ForCausalLM"
    return values if named in served or whole not in served else values | {"architectures": [whole]}


def without_lm_head(model: ModelDescription, config: Config) -> ModelDescription:
    """Turn a model that generates into an embedding model, which by default gives its last token's hidden state."""
    if model.pooling:
        return model
    variants = {site.variant for site in model.attentions} - {"gqa"} | {site.variant for site in model.recurrents}
    if model.fallback or variants:
        cause = f"only the {model.fallback} fallback serves it" if model.fallback else f"it has {min(variants)} layers"
        raise CheckpointError(f"--is-embedding does not support {model.architecture}: {cause}")
    config.require_value("is_causal", True)
    # Many embedding models bring code of their own, which makes a decoder's attention bidirectional.
    if any(key.startswith("AutoModel") for key in config.get("auto_map", dict[str, Any], {})):
        raise config.error("auto_map", "names the checkpoint's own model code, which is never run")
    heads = [f"{site.matrix.parts[0].name}." for site in model.linears if site.name == LM_HEAD]
    return replace(
        model,
        linears=tuple(site for site in model.linears if site.name != LM_HEAD),
        unused_prefixes=(*model.unused_prefixes, *(each for each in heads if f"{each}weight" not in model.tensors)),
        pooling=Pooling(modes=("lasttoken",), normalize=True),
    )


def read_pooling(default: Pooling, config: Config, source: Source) -> tuple[Pooling, tuple[str, ...]]:
    """Apply the checkpoint's sentence-transformers files to a family's `default`. Returns the result, and any notes."""
    if source.repo:
        files = [_MODULES, _TRANSFORMER, _SETTINGS, _TOKENIZER, "*Pooling/config.json"]
        locate(source.repo, files, source.revision, source.cache_dir)
    folder = Path(source.folder)
    transformer, settings = _read(folder, _TRANSFORMER), _read(folder, _SETTINGS)
    _refuse_other_inputs(transformer, settings)
    longest = transformer.get("max_seq_length", Count) or _read(folder, _TOKENIZER).get("model_max_length", Positive)
    prompts = {name: text or "" for name, text in settings.get("prompts", dict[str, str | None], {}).items()}
    if (default_prompt := settings.get("default_prompt_name", str)) not in (None, *prompts):
        raise settings.error("default_prompt_name", f"is {default_prompt!r}, which is none of its prompts")
    pooling = replace(
        default,
        max_length=min(int(longest), 2**31 - 1) if longest else None,
        lowercase=transformer.get("do_lower_case", bool, False),
        prompts=prompts,
        default_prompt=default_prompt,
        sigmoid=default.scores and _ends_in_sigmoid(config, settings),
    )
    modules = _read_modules(folder, default.scores)
    if len(modules) < 2:
        result = "scaled to unit length" if pooling.normalize else "not normalized"
        note = f"there is no {_MODULES}, so embeddings have {pooling.modes[0]} pooling, and are {result}"
        return pooling, () if pooling.scores else (note,)
    pooler = Config(read_json(folder / modules[1].path / "config.json"), f"{modules[1].path}/config.json: ")
    if any(prompts.values()) and not pooler.get("include_prompt", bool, True):
        raise pooler.error("include_prompt", "is false, but a prompt's tokens cannot be left out of the pooling")
    return replace(pooling, modes=_read_modes(pooler), normalize=len(modules) == 3), ()


def _read(folder: Path, name: str) -> Config:
    return Config(read_json(folder / name) if (folder / name).exists() else {}, f"{name}: ")


def _refuse_other_inputs(transformer: Config, settings: Config) -> None:
    """Refuse the settings under which sentence-transformers would prepare a text, or cut a vector, in another way."""
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if transformer.values.get(key):
            raise transformer.error(key, "is not supported")
    if "message" in transformer.section("modality_config").values:
        raise transformer.error("modality_config", "has inputs go through the chat template, which is not supported")
    if settings.get("truncate_dim", Count):
        raise settings.error("truncate_dim", "is not supported; a request's dimensions does the same")


def _read_modules(folder: Path, scores: bool) -> list[_Module]:
    if not (folder / _MODULES).exists():
        return []
    try:
        modules = msgspec.json.decode(read_utf8(folder / _MODULES), type=list[_Module])
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{_MODULES} is not a list of modules: {error}") from error
    names = [each.name for each in modules]
    served = ["Transformer"] if scores else ["Transformer", "Pooling", "Normalize"]
    if names not in (served, served[:2]):
        wanted = "a Transformer alone" if scores else "a Transformer, a Pooling and an optional Normalize"
        raise CheckpointError(f"{_MODULES} lists {', '.join(names) or 'nothing'}; this model is served with {wanted}")
    return modules


def _read_modes(pooler: Config) -> tuple[PoolingMode, ...]:
    old = [mode for key, mode in _OLD_MODE_KEYS.items() if pooler.get(key, bool, False)]
    modes = pooler.get("pooling_mode", PoolingMode | Annotated[list[PoolingMode], msgspec.Meta(min_length=1)], old)
    return tuple(modes or ["mean"]) if isinstance(modes, list) else (modes,)


def _ends_in_sigmoid(config: Config, settings: Config) -> bool:
    """Read a cross-encoder's activation from where sentence-transformers 6, 4 or an earlier version saved it."""
    places = [
        (settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    for saved, key in places:
        if path := saved.get(key, str):
            if not path.startswith("torch.") or not path.endswith((".Sigmoid", ".Identity")):
                raise saved.error(key, f"is {path!r}; only torch's Sigmoid and Identity are supported")
            return bool(path.endswith(".Sigmoid"))
    return True
