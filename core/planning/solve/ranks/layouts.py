"""Lists the parallel layouts that are worth planning for a number of GPUs. `--gpu all` and `--search` both use it."""

from collections.abc import Iterator

from msgspec.structs import replace

from core.api.models import ModelDescription
from core.planning.settings import Settings, given_settings
from core.planning.solve.ranks.parallelism import GPUS_IN_A_NODE

GPU_COUNTS = (*range(1, GPUS_IN_A_NODE + 1), 16, 24, 32, 48, 64)


def layouts(settings: Settings, model: ModelDescription, gpus: int) -> Iterator[Settings]:
    """Yield `settings` under each layout of a replica over `gpus`, the simplest first.

    Sizes that the flags give are kept. With `--pp-size`, `gpus` counts those of one stage. With `--tp-size`, it is
    ignored.
    """
    given = {name: getattr(settings, name) for name in given_settings(settings, ["ep_size", "attn_dp_size", "nnodes"])}
    if settings.enable_dp_attention or settings.dp_size > 1:
        given["attn_dp_size"] = settings.attn_dp_size
    seen = []
    for tp, pp in _stage_sizes(settings, model, gpus):
        for groups, ep in _group_sizes(model, tp):
            sizes = {"attn_dp_size": groups, "ep_size": ep, "nnodes": max(tp * pp // GPUS_IN_A_NODE, 1)} | given
            attempt = replace(settings, tp_size=tp, pp_size=pp, **sizes)
            splits = all(site.heads % (tp // groups) == 0 for site in model.attentions)
            if (splits or settings.tp_size > 1 or settings.enable_dp_attention) and attempt not in seen:
                seen.append(attempt)
                yield attempt


def _stage_sizes(settings: Settings, model: ModelDescription, gpus: int) -> list[tuple[int, int]]:
    """Return pairs of a TP size and a PP size."""
    if settings.tp_size > 1 or settings.pp_size > 1:
        return [(settings.tp_size if settings.tp_size > 1 else gpus, settings.pp_size)]
    # A stage takes a node. Within one, stages use the GPUs that a TP size of a power of two leaves over.
    tp = GPUS_IN_A_NODE if gpus > GPUS_IN_A_NODE else min(gpus & -gpus, max(gpus // 2, 1))
    return [(gpus, 1), *[(tp, gpus // tp)] * (model.pipelined and tp < gpus)]


def _group_sizes(model: ModelDescription, tp: int) -> list[tuple[int, int]]:
    """Return pairs of a number of DP-attention groups and an EP size."""
    if tp == 1 or not model.experts or any(site.down.experts % tp for site in model.experts):
        return [(1, 1)]
    return [(1, 1), (max(tp // GPUS_IN_A_NODE, 1), tp), (tp, tp)]
