"""Describes a checkpoint from its metadata: the model in its config, and the weight format of each site."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from core.api import UNQUANTIZED, WeightFormat
from core.api.models import Config, LinearSite, Matrix, ModelDescription, Part, WeightedSite
from core.checkpoint.metadata import Metadata, read_preprocessor
from core.errors import CheckpointError
from core.planning.inputs.model.architectures import recover_architecture
from core.planning.inputs.model.families import (
    describe_model,
    describe_own_draft,
    describe_separate_draft,
    describe_towers,
)
from core.planning.inputs.model.overrides import overridden, override_problems
from core.planning.inputs.model.pooling import read_pooling, with_causal_lm_architecture, without_lm_head
from core.planning.inputs.model.quantization import (
    named_modules,
    read_quantization,
    unread_schemes,
    unsupported_features,
)
from core.planning.inputs.model.tensor_names import Matched, match_names, outside_the_model
from core.planning.inputs.model.tensors import Headers, expected_tensor, header_problems, is_plain, with_kv_scales
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import install_hint_for_quantization
from core.planning.problems import Edit, Problem
from core.planning.wording import some


@dataclass(frozen=True, slots=True, eq=False)
class StoredModel:
    """A whole, unsharded model as its checkpoint stores it, with any problems found in the metadata."""

    metadata: Metadata
    description: ModelDescription
    dtype: str | None
    """The dtype that the checkpoint was saved in, if its config says."""
    formats: Mapping[str, WeightFormat]
    """The weight format of each site, by site name."""
    problems: tuple[Problem, ...]
    format_conflicts: tuple[tuple[str, str], ...] = ()
    """Pairs of weight formats that match the same module: the one that was chosen, and one that was not."""
    preferred: str | None = None
    """The value of `--quantization` that decided between conflicting formats."""
    names_on_disk: Mapping[str, str] = field(default_factory=dict)
    """The name in the files of each tensor that the description, and `metadata.headers`, call something else."""
    tower_fault: str | None = None
    """Why the model's vision and audio encoders cannot be served. It matters only if they are asked for."""


def read_model(
    metadata: Metadata,
    overrides: Mapping[str, Any],
    registry: Registry,
    preferred: str | None = None,
    model_impl: str = "auto",
    pixel_limits: Mapping[str, Any] | None = None,
    is_embedding: bool = False,
) -> StoredModel:
    """Describe the target model from its checkpoint's metadata, with `overrides` applied to the config.

    Raises `CheckpointError` if the config describes nothing that the rest of planning could work on. Lesser faults are
    returned in `problems`.
    """
    values = overridden(metadata.config, overrides)
    served = [name for family in registry.families.values() for name in family.architectures]
    if architecture := recover_architecture(values, served):
        note = (
            f"config.json's architectures is {json.dumps(values.get('architectures'))}, and is read as {architecture}"
        )
        values["architectures"], metadata = [architecture], replace(metadata, notes=(*metadata.notes, note))
    config = Config(with_causal_lm_architecture(values, served) if is_embedding else values)

    def describe(headers: Headers) -> ModelDescription:
        model = describe_model(config, headers, registry, model_impl)
        return without_lm_head(model, config) if is_embedding else model

    matched = match_names(describe, metadata.headers)
    if matched.model.pooling:
        pooling, notes = read_pooling(matched.model.pooling, config, metadata.source)
        matched = replace(matched, model=structs.replace(matched.model, pooling=pooling))
        metadata = replace(metadata, notes=(*metadata.notes, *notes))
    if skipped := dict.fromkeys(outside_the_model(matched.model, matched.headers)):
        matched = replace(
            matched,
            headers={name: each for name, each in matched.headers.items() if name not in skipped} or matched.headers,
        )
        note = f"tensors that are no part of the model are skipped: {some(list(skipped))}"
        metadata = replace(metadata, notes=(*metadata.notes, note))
    stored = _with_towers(_as_stored(matched, config, metadata, registry, preferred), config, pixel_limits, registry)
    return replace(stored, problems=(*override_problems(overrides, metadata.config, config), *stored.problems))


def _with_towers(
    stored: StoredModel, config: Config, pixel_limits: Mapping[str, Any] | None, registry: Registry
) -> StoredModel:
    try:
        preprocessor = read_preprocessor(stored.metadata.source, pixel_limits or {})
        towers = describe_towers(config, preprocessor, stored.metadata.headers, stored.description, registry)
    except CheckpointError as error:
        return replace(stored, tower_fault=str(error))
    return replace(stored, description=structs.replace(stored.description, towers=towers))


def read_draft(target: StoredModel, metadata: Metadata | None, registry: Registry) -> StoredModel | None:
    """Describe the draft model in `metadata` or, without that, the target's own draft. None if there is neither."""
    if metadata:
        config = Config(metadata.config)
        draft = describe_separate_draft(config, metadata.headers, target.description, registry)
        return _as_stored(Matched(draft, metadata.headers), config, metadata, registry, target.preferred)
    config = Config(target.description.config)
    if not (found := describe_own_draft(config, target.metadata.headers, target.description, registry)):
        return None
    model, names = found
    own = match_names(lambda _: model, {name: target.metadata.headers[name] for name in names})
    return _as_stored(own, config, target.metadata, registry, target.preferred, in_target=True)


def _as_stored(
    matched: Matched,
    config: Config,
    metadata: Metadata,
    registry: Registry,
    preferred: str | None,
    in_target: bool = False,
) -> StoredModel:
    model, headers, problems = with_kv_scales(matched.model, matched.headers), matched.headers, []
    dtype = config.get("dtype", str, config.get("torch_dtype", str))
    quantization = read_quantization(config, metadata.exported_quantization)
    candidates = sorted(registry.formats.values(), key=lambda f: (f.name != preferred, preferred not in f.spellings))
    claims, causes = _claims(quantization, list(_quantizable(model, quantization)), candidates)
    format_conflicts = tuple(dict.fromkeys(_format_conflicts(quantization, claims, candidates)))
    by_module = _formats_by_module(model, claims, headers, registry.formats[UNQUANTIZED])
    formats = {site.name: by_module[site.matrices[0].parts[0].name] for site in model.weighted_sites}
    if not causes and any(claims.values()):  # A mixed-precision config may have one more scheme than can be read.
        unclaimed = (module for module, claim in claims.items() if not (claim or is_plain(module, headers)))
        causes = list(unread_schemes(quantization, unclaimed))
    if causes := [*causes, *unsupported_features(quantization)]:
        problems += [Problem(f"the checkpoint's quantization cannot be read: {c}", comes_first=True) for c in causes]
    elif quantization and not in_target and not any(claims.values()):  # Exporters often skip the target's own draft.
        problems.append(_unknown_quantization_problem(quantization, registry))
    elif unfusable := [fault for site in model.weighted_sites for fault in _fusion_errors(site, by_module)]:
        problems.append(Problem(f"modules that run as one matrix cannot be joined: {some(unfusable, 2)}"))
    elif headers:
        problems += header_problems(model, formats, headers)
    others = tuple(Edit("quantization", other) for _, other in format_conflicts)
    problems = [replace(each, edits=(*each.edits, *others)) for each in problems]
    metadata = replace(metadata, headers=headers)
    return StoredModel(
        metadata, model, dtype, formats, tuple(problems), format_conflicts, preferred, matched.names_on_disk
    )


def _is_quantizable(site: WeightedSite) -> bool:
    return not (isinstance(site, LinearSite) and site.plain)


def quantized_at_load(stored: StoredModel, target: WeightFormat) -> dict[str, WeightFormat]:
    """Return each site's weight format once the model is quantized to `target` as it loads."""
    return {
        site.name: stored.formats[site.name] if not _is_quantizable(site) or _is_expanded(site) else target
        for site in stored.description.weighted_sites
    }


def _unknown_quantization_problem(quantization: Mapping[str, Any], registry: Registry) -> Problem:
    # Any short field of the quantization config may be the cause. The long ones are lists of modules.
    fields = [f"{key} {text}" for key, value in quantization.items() if len(text := json.dumps(value)) <= 40]
    advice = (
        install_hint_for_quantization(quantization, registry)
        or ", and a plugin can add others (see docs/operators/models.md)"
    )
    return Problem(
        f"no installed weight format reads the checkpoint's quantization ({', '.join(fields)}); "
        f"installed are {', '.join(registry.formats)}{advice}",
        comes_first=True,
    )


def _is_expanded(site: WeightedSite) -> bool:
    return isinstance(site, LinearSite) and site.expanded


def _parts(site: WeightedSite) -> Iterator[tuple[Matrix, Part]]:
    return ((matrix, part) for matrix in site.matrices for part in matrix.parts)


def _quantizable(model: ModelDescription, quantization: Mapping[str, Any]) -> Iterator[str]:
    """Yield the modules that may be quantized, under the names that the quantization config has for them."""
    named = named_modules(quantization)
    for site in model.weighted_sites:
        modules = (model.checkpoint_prefix + part.module(0) for _, part in _parts(site))
        yield from (module for module in modules if _is_quantizable(site) or module in named)


def _claims(
    quantization: Mapping[str, Any], modules: Sequence[str], candidates: Sequence[WeightFormat]
) -> tuple[dict[str, WeightFormat | None], list[str]]:
    """Map each module to the first candidate format that matches it, and collect the formats' reasons for the rest.

    One plugin's format may raise on a config meant for another's, so an exception counts only if no format matches.
    """
    claims: dict[str, WeightFormat | None] = dict.fromkeys(modules)
    unclaimed, causes, faults = modules if quantization else [], list[str](), list[str]()

    def ask(asked: WeightFormat, question: Callable[[Mapping[str, Any], str], Any]) -> dict[str, Any]:
        try:
            return {module: answer for module in unclaimed if (answer := question(quantization, module))}
        except Exception as error:
            faults.append(f"the quantization config is malformed for {asked.name}: {error!r}")
            return {}

    for each in candidates:
        claims |= dict.fromkeys(ask(each, each.match), each)
        unclaimed = [module for module in unclaimed if not claims[module]]
    for each in {each.explain: each for each in candidates}.values():  # Related formats share one `explain`.
        causes += ask(each, each.explain).values()
    if faults and not any(claims.values()):
        raise CheckpointError(faults[0])
    return claims, list(dict.fromkeys(causes))


def _format_conflicts(
    quantization: Mapping[str, Any], claims: Mapping[str, WeightFormat | None], candidates: Sequence[WeightFormat]
) -> Iterator[tuple[str, str]]:
    """Yield the name of a module's format, paired with that of each later candidate that matches the module too."""
    claimed: dict[str, WeightFormat] = {}
    for each in candidates:
        with suppress(Exception):  # A format that raises on this config does not match it.
            yield from (
                (taken.name, each.name) for module, taken in claimed.items() if each.match(quantization, module)
            )
        claimed |= {module: each for module, taken in claims.items() if taken is each}


def _formats_by_module(
    model: ModelDescription, claims: Mapping[str, WeightFormat | None], headers: Headers, plain: WeightFormat
) -> dict[str, WeightFormat]:
    """Return each module's weight format: the one in the config, unless the tensor headers contradict it.

    The headers may show a module to be unquantized, or in a format that other modules use. The first expert decides for
    all experts, whose headers are checked against that format later.
    """
    in_use = {each.name: each for each in (plain, *claims.values()) if each}.values()

    def settle(matrix: Matrix, part: Part) -> WeightFormat:
        claimed = claims.get(model.checkpoint_prefix + (module := part.module(0))) or plain
        for candidate in (claimed, *in_use) if headers else ():
            tensors = [expected_tensor(matrix, part, spec) for spec in candidate.tensors]
            if all((name := each.find(module, headers)) and each.takes_dtype(headers[name].dtype) for each in tensors):
                return candidate
        return claimed

    return {part.name: settle(matrix, part) for site in model.weighted_sites for matrix, part in _parts(site)}


def _fusion_errors(site: WeightedSite, formats: Mapping[str, WeightFormat]) -> Iterator[str]:
    """Yield the reasons why a site's modules, such as Q, K and V, cannot be concatenated into one matrix."""
    first, *others = (part for _, part in _parts(site))
    stored = formats[first.name]
    for part in others:
        if formats[part.name] is not stored:
            yield f"{first.module(0)} is {stored.name} but {part.module(0)} is {formats[part.name].name}"
    block = max(spec.block[0] for spec in stored.tensors) or 1
    for matrix in site.matrices:
        for part in matrix.parts[:-1]:
            if part.rows % block:
                yield f"the {part.rows} output features of {part.module(0)} end inside a scale block of {block}"
