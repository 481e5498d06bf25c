"""Sizes the pool of recurrent state, which also limits how many requests can run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from core.api import SNAPSHOT_INTERVAL, RecurrentNeed, dtype_bytes
from core.plan import Binding, StatePlan
from core.planning.problems import Edit, Shortfall
from core.planning.settings import Settings
from core.planning.wording import counted, size

_MOST_SNAPSHOTS, _MOST_CPU_SNAPSHOTS = 4096, 256
"""The most slots that the planner adds for snapshots. Beyond that, a small model's memory serves better as KV."""
_DEFAULT_RATIO = 0.9
_RUNNING_SHARE = 2 / 3
"""The share of the slots that running requests may take by default. The rest are always there for snapshots."""
_MOST_OF_BUDGET = 0.8
"""The share of the caches' memory that the state may take in order to honour `--max-running-requests`."""


@dataclass(frozen=True, slots=True)
class StateSizes:
    """One rank's state pool, and how many requests it lets run."""

    plan: StatePlan
    sequences: int
    notes: tuple[str, ...]
    shortfalls: tuple[Shortfall, ...]


def bytes_per_slot(bindings: Sequence[Binding]) -> int:
    """Return the bytes of one state in all recurrent layers of a rank; 0 if the model has none."""
    return sum(
        len(binding.sites) * math.prod(shape) * dtype_bytes(dtype)
        for binding in bindings
        if isinstance(binding.need, RecurrentNeed) and binding.phase == "prefill"
        for shape, dtype in binding.need.state_tensors.values()
    )


def fit_state(
    settings: Settings,
    slot_bytes: int,
    sequences: int,
    page_size: int,
    dp_groups: int,
    *,
    on_gpu: bool,
    budget: float,
    room: float,
) -> StateSizes:
    """Choose the number of state slots, and lower the limit of `sequences` running requests to what they can hold.

    `--mamba-full-memory-ratio` divides `budget` between state and KV. `room` is the most that the state can ever take.
    """
    caching, ratio = not settings.disable_radix_cache, settings.mamba_full_memory_ratio
    alignment = math.lcm(SNAPSHOT_INTERVAL, page_size)
    if settings.max_mamba_cache_size:
        slots = -(-settings.max_mamba_cache_size // dp_groups)
    else:
        share = budget / (1 + 1 / (ratio or _DEFAULT_RATIO))
        if settings.max_running_requests and not ratio:
            wanted = math.ceil(sequences / _RUNNING_SHARE) + 1
            share = max(share, min(wanted * slot_bytes, _MOST_OF_BUDGET * room))
        # Each snapshot needs its own stretch of cached KV.
        snapshots = (settings.max_total_tokens or 2**31) // alignment + 1 if caching else 0
        snapshots = min(snapshots, _MOST_SNAPSHOTS if on_gpu else _MOST_CPU_SNAPSHOTS)
        slots = max(min(int(min(share, room)) // slot_bytes - 1, sequences + snapshots), 1 + caching)
    most = slots
    if caching:  # A hit reads its snapshot while it writes the request's own slot, so one slot must stay spare.
        most = max(slots - 1 if settings.max_running_requests else int(slots * _RUNNING_SHARE), 1)
    running, notes, shortfalls = min(sequences, most), [], []
    if running < sequences:
        held = f"{counted(slots, 'slot')} of recurrent state ({size(slot_bytes)} each)"
        raised = "--max-mamba-cache-size" if settings.max_mamba_cache_size else "--mamba-full-memory-ratio"
        message = (
            f"the {held} limit the running requests to {running * dp_groups}, not {sequences * dp_groups}; "
            f"a higher {raised} allows more"
        )
        if settings.max_running_requests:
            sizing = Edit.drop("max_mamba_cache_size"), Edit.drop("mamba_full_memory_ratio")
            shortfalls.append(Shortfall("requests", message, (*sizing, Edit("mamba_ssm_dtype", "bfloat16"))))
        else:
            notes.append(message)
    interval = -(-settings.mamba_track_interval // alignment) * alignment if caching and slots > running else 0
    if caching and not interval:
        notes.append("no prefix is ever reused, since the only slot of recurrent state leaves none for a snapshot")
    elif interval and interval != settings.mamba_track_interval:
        notes.append(f"--mamba-track-interval is rounded up to {interval}, a multiple of {alignment}")
    plan = StatePlan(slots=slots, bytes_per_slot=slot_bytes, track_interval=interval, alignment=alignment)
    return StateSizes(plan, running, tuple(notes), tuple(shortfalls))
