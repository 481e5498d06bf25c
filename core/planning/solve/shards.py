"""What one rank holds of a model. It takes a walk over every site, so each is worked out once."""

from collections.abc import Mapping
from dataclasses import dataclass

from core.api import Role, WeightFormat
from core.plan import FormatPlan, Layout, WeightsPlan
from core.planning.inputs.stored import StoredModel, quantized_at_load
from core.planning.inputs.tensors import weight_bytes
from core.planning.solve.demands import Served, group_sites
from core.planning.solve.sharding import shard, split_faults


@dataclass(frozen=True, slots=True)
class Shard:
    served: Served
    weights: WeightsPlan
    faults: Mapping[str, bool]
    """Why the layout cannot cut the model, and whether each lies in its experts."""


class Shards:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Shard] = {}

    def of(
        self,
        role: Role,
        stored: StoredModel,
        made_at_load: WeightFormat | None,
        layout: Layout,
        dtype: str,
        dummy: bool,
    ) -> Shard:
        key = (
            role,
            stored,
            made_at_load and made_at_load.name,
            layout.tp,
            layout.ep,
            layout.attention_dp,
            dtype,
            dummy,
        )
        if key not in self._known:
            formats = quantized_at_load(stored, made_at_load) if made_at_load else stored.formats
            model, used = shard(stored.description, layout), {each.name: each for each in formats.values()}
            weights = WeightsPlan(
                source=stored.metadata.source,
                files=stored.metadata.files,
                dummy=dummy,
                formats={
                    name: FormatPlan(name, tuple(f.tensors), f.dequantize, f.quantize) for name, f in used.items()
                },
                site_formats={site: each.name for site, each in formats.items()},
                quantize_at_load=made_at_load is not None,
                size=weight_bytes(model, formats, dtype),
            )
            served = group_sites(role, model, weights.site_formats, layout.ep)
            self._known[key] = Shard(served, weights, split_faults(stored.description, formats, layout))
        return self._known[key]
