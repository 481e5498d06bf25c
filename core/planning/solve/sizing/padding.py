"""Counts the memory that kernels add to weights by padding them, as their offers declare."""

from collections.abc import Sequence

from core.api.offers import Padding
from core.plan import Binding, WeightsPlan
from core.planning.inputs.model.tensors import weight_bytes
from core.planning.solve.backends.site_groups import GroupedModel


def padding_of_sites(bindings: Sequence[Binding], role: str) -> dict[str, Padding]:
    """Return the padding of each site of the target, or of the draft, whose kernel pads its weights."""
    return {site: each.padding for each in bindings if each.padding and each.role == role for site in each.sites}


def padding_bytes(grouped: GroupedModel, weights: WeightsPlan, bindings: Sequence[Binding], dtype: str) -> int:
    """Return the bytes by which one rank's shard of a model grows when the chosen kernels prepare it."""
    if not (padding := padding_of_sites(bindings, grouped.role)):
        return 0
    formats = {site: weights.formats[name] for site, name in weights.site_formats.items()}
    return weight_bytes(grouped.model, formats, dtype, padding) - weights.size
