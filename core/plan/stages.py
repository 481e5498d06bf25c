"""Which of a model's sites, tensors and bindings belong to a pipeline stage."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from core.api.models import LM_HEAD, LinearSite, ModelDescription, PlainTensor
from core.plan.bindings import Binding

_LAYER_IN_NAME = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def stage_model(model: ModelDescription, layers: range) -> ModelDescription:
    """Return the part of a model that the stage with these layers loads.

    The first stage has the embeddings, and the last has the LM head. The rest of what lies outside the layers is small,
    such as the final norm, and every stage has it.
    """
    is_last = layers.stop == model.num_layers

    def has_linear(site: LinearSite) -> bool:
        return site.layer in layers if site.layer is not None else is_last or site.name != LM_HEAD

    linears = tuple(filter(has_linear, model.linears))
    tied = {f"{site.matrix.parts[0].name}.weight" for site in linears if site.layer is None}

    def has_tensor(name: str, tensor: PlainTensor) -> bool:
        if found := _LAYER_IN_NAME.search(name):
            return int(found[1]) in layers
        return layers.start == 0 or not tensor.sharded or name in tied

    return replace(
        model,
        linears=linears,
        experts=tuple(site for site in model.experts if site.layer in layers),
        attentions=tuple(site for site in model.attentions if site.layer in layers),
        recurrents=tuple(site for site in model.recurrents if site.layer in layers),
        tensors={name: tensor for name, tensor in model.tensors.items() if has_tensor(name, tensor)},
    )


def stage_models(model: ModelDescription, cuts: Iterable[range]) -> Iterator[ModelDescription]:
    """Yield `stage_model` for each run of layers. It reads each tensor's name once, rather than once for every run."""
    by_layer: dict[int | None, dict[str, PlainTensor]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        found = _LAYER_IN_NAME.search(name)
        by_layer[int(found[1]) if found else None][name] = tensor
    for layers in cuts:
        tensors = {name: tensor for layer in (None, *layers) for name, tensor in by_layer[layer].items()}
        yield stage_model(replace(model, tensors=tensors), layers)


def stage_bindings(bindings: Iterable[Binding], part: ModelDescription) -> tuple[Binding, ...]:
    """Narrow bindings to the sites of `part`, a result of `stage_model`, and drop those that are left with none."""
    layers = {site.name: site.layer for site in (*part.weighted_sites, *part.attentions, *part.recurrents)}
    narrowed = []
    for binding in bindings:
        if sites := tuple(site for site in binding.sites if site in layers):
            own = {layers[site] for site in sites}
            narrowed.append(replace(binding, sites=sites, layers=tuple(n for n in binding.layers if n in own)))
    return tuple(narrowed)
