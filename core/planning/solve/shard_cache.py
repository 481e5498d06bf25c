"""Caches one rank's shard of a model across candidate fixes, because computing it walks over every site."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from core.api import UNQUANTIZED, Role, WeightFormat
from core.api.models import ModelDescription
from core.plan import FormatPlan, Layout, WeightsPlan
from core.planning.inputs.model.checkpoint import StoredModel, quantized_at_load
from core.planning.inputs.model.tensors import weight_bytes
from core.planning.solve.backends.site_groups import GroupedModel, group_sites
from core.planning.solve.ranks.sharding import shard, sharding_errors


@dataclass(frozen=True, slots=True)
class ModelShard:
    """One rank's shard of the target or draft model: its grouped sites, and the weights to load."""

    grouped: GroupedModel
    weights: WeightsPlan
    errors: Mapping[str, bool]
    """The reasons why the layout cannot shard the model, each mapped to whether it is in the experts."""


class ShardCache:
    """Computes the `ModelShard` for each combination of model, parallel sizes, dtype and weight format only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], ModelShard] = {}

    def get(
        self,
        role: Role,
        stored: StoredModel,
        load_time_format: WeightFormat | None,
        layout: Layout,
        dtype: str,
        dummy: bool,
    ) -> ModelShard:
        """Return one rank's shard of `stored`, quantized to `load_time_format` if that is given."""
        key = (
            role,
            stored,
            load_time_format and load_time_format.name,
            layout.tp,
            layout.ep,
            layout.attention_dp,
            dtype,
            dummy,
        )
        if key not in self._known:
            formats = quantized_at_load(stored, load_time_format) if load_time_format else stored.formats
            whole = _joined(stored.description, formats)
            formats = {site.name: formats[site.name] for site in whole.weighted_sites}
            model, used = shard(whole, layout, formats), {each.name: each for each in formats.values()}
            weights = WeightsPlan(
                source=stored.metadata.source,
                files=stored.metadata.files,
                dummy=dummy,
                formats={
                    name: FormatPlan(name, tuple(f.tensors), f.dequantize, f.quantize) for name, f in used.items()
                },
                site_formats={site: each.name for site, each in formats.items()},
                quantize_at_load=load_time_format is not None,
                size=weight_bytes(model, formats, dtype),
                names_on_disk=dict(stored.names_on_disk),
            )
            grouped = group_sites(role, model, weights.site_formats, layout.ep)
            self._known[key] = ModelShard(grouped, weights, sharding_errors(whole, formats, layout))
        return self._known[key]


def _joined(model: ModelDescription, formats: Mapping[str, WeightFormat]) -> ModelDescription:
    """Merge each linear site into the one that it `joins`, where both are unquantized, to save a GEMM."""
    sites = {site.name: site for site in model.linears}
    for site in model.linears:
        if site.joins and formats[site.name].name == formats[site.joins].name == UNQUANTIZED:
            host, parts = sites[site.joins], sites.pop(site.name).matrix.parts
            sites[host.name] = replace(host, matrix=replace(host.matrix, parts=(*host.matrix.parts, *parts)))
    return replace(model, linears=tuple(sites.values()))
