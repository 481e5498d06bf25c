"""Finds the installed family that serves a checkpoint's architecture, and has it describe the model."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar, get_args

from msgspec.structs import replace

from core.api import RopeMode
from core.api.models import AttentionSite, Config, DraftFamily, ModelDescription, ModelFamily, Tower
from core.errors import CheckpointError
from core.planning.inputs.model.inspection import inspect_model
from core.planning.inputs.model.unserved import unserved_reason
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import install_hint_for_architecture

_Family = TypeVar("_Family", ModelFamily, DraftFamily)
_ROPE_MODES = {"gqa": get_args(RopeMode), "block_sparse": ("full", "partial")}
_NO_REMOTE_CODE = "a checkpoint's own code is never run"


def describe_model(
    config: Config, on_disk: Collection[str], registry: Registry, model_impl: str = "auto"
) -> ModelDescription:
    """Describe a target model. `on_disk` has its tensor names. Raises `CheckpointError` if it cannot be served.

    `model_impl` is the value of `--model-impl`.
    """
    families = registry.families.values()
    if model_impl != "transformers" and not _find(config, families):
        _refuse_if_known(config.architecture)
    if model_impl == "transformers" or (model_impl == "auto" and not _find(config, families)):
        if fallback := _find_fallback(config, [each for each in families if model_impl in ("auto", each.name)]):
            model = _described(fallback, lambda: inspect_model(fallback, config, on_disk), ["none"])
            return replace(model, fallback=fallback.name)
        if model_impl != "auto":
            raise CheckpointError(f"the installed transformers has no {config.architecture}; {_NO_REMOTE_CODE}")
    fault = "is not supported" if model_impl == "auto" else f"is not supported with --model-impl {model_impl}"
    has_fallback = model_impl == "auto" and any(each.fallback for each in families)
    family = _require(config, families, fault, registry, "; the installed transformers lacks it too" * has_fallback)
    return replace(_described(family, lambda: family.describe(config, on_disk), ["none"]), pipelined=family.pipelined)


def describe_towers(
    config: Config, preprocessor: Config, on_disk: Collection[str], model: ModelDescription, registry: Registry
) -> tuple[Tower, ...]:
    """Describe a target model's vision and audio encoders. Raises `CheckpointError` if they cannot be served."""
    family = registry.families[model.fallback] if model.fallback else _find(config, registry.families.values())
    if not (family and family.describe_towers):
        return ()
    with _blaming(family):
        towers = tuple(family.describe_towers(config, preprocessor, on_disk))
        for mrope in (tower.mrope for tower in towers if tower.mrope):
            for site in model.attentions:
                width = site.rotary_dim or site.head_dim
                if site.variant != "gqa" or site.rope == "none" or not width == mrope.rope.dim == 2 * len(mrope.axes):
                    raise ValueError(f"its M-RoPE is not the RoPE of {site.name}")
    return towers


def _find_fallback(config: Config, families: Iterable[ModelFamily]) -> ModelFamily | None:
    for each in families:
        with _blaming(each):
            if each.fallback and each.fallback(config.architecture):
                return each
    return None


def describe_separate_draft(
    config: Config, on_disk: Collection[str], target: ModelDescription, registry: Registry
) -> ModelDescription:
    """Describe a draft model that has a checkpoint of its own. Raises `CheckpointError` if it cannot be served."""
    if target.fallback:
        raise CheckpointError(f"a target that the {target.fallback} fallback serves can have no draft model")
    separate = [each for each in registry.drafts.values() if not each.prefix_in_target]
    if not _find(config, separate):
        _refuse_if_known(config.architecture)
    family = _require(config, separate, "is no draft model", registry)
    return _described(family, lambda: family.describe(config, on_disk, target), family.kinds)


def describe_own_draft(
    config: Config, on_disk: Collection[str], target: ModelDescription, registry: Registry
) -> tuple[ModelDescription, list[str]] | None:
    """Describe the draft in the target's own checkpoint, and list its tensors on disk. None if it has no draft."""
    family = _find(config, [each for each in registry.drafts.values() if each.prefix_in_target])
    if target.fallback or not (family and family.prefix_in_target):
        return None
    with _blaming(family):
        prefix = family.prefix_in_target(config)
    if prefix is None:
        return None
    own = [name for name in on_disk if name.startswith(prefix)]
    if on_disk and not own:
        return None  # Some publishers strip the draft, and leave the config as it was.
    return _described(family, lambda: family.describe(config, own, target), family.kinds), own


def _find(config: Config, families: Iterable[_Family]) -> _Family | None:
    return next((each for each in families if config.architecture in each.architectures), None)


def _refuse_if_known(architecture: str) -> None:
    """Refuse an architecture that no installed family serves, if it is left out on purpose or its plugin is absent."""
    if reason := unserved_reason(architecture):
        raise CheckpointError(f"the architecture is {architecture}, and {reason}")
    if advice := install_hint_for_architecture(architecture):
        raise CheckpointError(f"no installed plugin serves the architecture {architecture}{advice}")


def _require(config: Config, families: Collection[_Family], fault: str, registry: Registry, also: str = "") -> _Family:
    if family := _find(config, families):
        return family
    known = ", ".join(sorted(name for each in families for name in each.architectures))
    unless = ", unless a skipped plugin serves it" if registry.failures else ""
    raise CheckpointError(
        f"the architecture {config.architecture} {fault}{unless}; these are: {known}{also}; a plugin can add others"
    )


def _described(
    family: ModelFamily | DraftFamily, describe: Callable[[], ModelDescription], kinds: Collection[str]
) -> ModelDescription:
    """Call a family's `describe`, and check what it returns."""
    with _blaming(family):
        if not isinstance(model := describe(), ModelDescription):
            raise TypeError(f"describe returned {type(model).__name__}, not a ModelDescription")
        if model.draft_kind not in kinds:
            raise ValueError(f"its draft_kind is {model.draft_kind!r}, not {' or '.join(map(repr, kinds))}")
        if not model.attentions:
            raise ValueError("it has no attention site")
        if model.recurrents and model.draft_kind != "none":
            raise CheckpointError("the draft has recurrent layers, which only a target model may have")
        if model.block_size and model.draft_kind == "none":
            raise ValueError("it has a block_size, which only a draft may have")
        for site in model.attentions:
            _check_rope(site)
            _check_compression(site)
            _check_blocks(site)
            if not site.causal and not ((model.block_size or model.pooling) and site.variant == "gqa"):
                raise ValueError(
                    f"{site.name} is not causal, which only a block draft's or an encoder's GQA sites may be"
                )
            if model.pooling and (site.variant != "gqa" or model.recurrents or (site.window and not site.causal)):
                raise ValueError("it has a pooling, so it must have only GQA sites, and no window that is not causal")
        if model.shares_picks:
            _check_shared_picks(model)
    return model


def _check_rope(site: AttentionSite) -> None:
    if site.rope not in (modes := _ROPE_MODES.get(site.variant, ["full"])):
        raise ValueError(f"the rope of {site.name} is {site.rope!r}, not {' or '.join(map(repr, modes))}")
    if site.rotary_dim not in (range(2, site.head_dim, 2) if site.rope == "partial" else [0]):
        wanted = f"even and below its head_dim of {site.head_dim}" if site.rope == "partial" else "0"
        raise ValueError(f"{site.name} has {site.rope} rope, so its rotary_dim must be {wanted}, not {site.rotary_dim}")


def _check_compression(site: AttentionSite) -> None:
    if site.variant != "compressed":
        if site.compress_ratio:
            raise ValueError(f"{site.name} has a compress_ratio, but its variant is {site.variant!r}")
    elif site.window < 1 or site.kv_heads != 1 or site.kv_source:
        raise ValueError(f"{site.name} is compressed attention, so it must have a window and one KV head of its own")
    elif site.index_topk and not site.compress_ratio:
        raise ValueError(f"{site.name} has an indexer, but no compress_ratio")


def _check_blocks(site: AttentionSite) -> None:
    if site.variant != "block_sparse":
        if site.index_block:
            raise ValueError(f"{site.name} has an index_block, but its variant is {site.variant!r}")
    elif not 0 < site.index_block <= site.index_topk or site.index_topk % site.index_block:
        raise ValueError(f"{site.name} is block-sparse, so its index_topk must be a multiple of its index_block")
    elif site.window or site.kv_source or site.index_dim < (site.rotary_dim or site.head_dim):
        raise ValueError(f"{site.name} is block-sparse, so it must have its own KV, no window, and room for RoPE")


def _check_shared_picks(model: ModelDescription) -> None:
    """Check that one kernel will serve all the sparse sites, since only that kernel can read the picks it records."""
    first, *others = (site for site in model.attentions if site.variant == "sparse_mla" or site.reuses_picks)
    if first.reuses_picks:
        raise ValueError(f"{first.name} reuses picks, but no earlier site has an indexer")
    for site in others:
        if replace(site, name=first.name, layer=first.layer, reuses_picks=False) != first:
            raise ValueError(f"it shares picks, but {site.name} differs in shape from {first.name}")


@contextmanager
def _blaming(family: ModelFamily | DraftFamily) -> Iterator[None]:
    """Turn a bug in a family's code into a refusal that names the family."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"the family {family.name} failed to describe this model: {cause}") from error
