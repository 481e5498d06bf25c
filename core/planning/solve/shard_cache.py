"""Caches one rank's shard of a model across candidate fixes, because computing it walks over every site."""

from collections.abc import Mapping
from dataclasses import dataclass

from core.api import Role, WeightFormat
from core.plan import FormatPlan, Layout, WeightsPlan
from core.planning.inputs.checkpoint import StoredModel, quantized_at_load
from core.planning.inputs.tensors import weight_bytes
from core.planning.solve.sharding import shard, sharding_errors
from core.planning.solve.site_groups import GroupedModel, group_sites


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
            model, used = shard(stored.description, layout), {each.name: each for each in formats.values()}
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
            self._known[key] = ModelShard(grouped, weights, sharding_errors(stored.description, formats, layout))
        return self._known[key]
