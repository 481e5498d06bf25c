"""Sizes the prefix cache's tier in host memory, and checks that the host can hold it for all of its ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core.api import CPU
from core.plan import Binding, HostPlan, KVCost, Layout, MemoryPlan
from core.planning.inputs.machine.hardware import MIB
from core.planning.inputs.machine.host import Host
from core.planning.problems import Edit, Problem
from core.planning.settings import HICACHE_SETTINGS, Settings, flag, given_settings
from core.planning.solve.sizing.state_memory import bytes_per_slot
from core.planning.wording import counted, size

_GB = 10**9
_DEFAULT_RATIO = 2
_STAGING_BYTES = 64 * MIB
_USABLE = 0.9
"""The share of the host's memory that the ranks may take. Pinned memory cannot be swapped out."""
_OFF = Edit.drop("enable_hierarchical_cache")


@dataclass(frozen=True, slots=True)
class HostTier:
    """The plan of the host tier, or None if it is off or refused, with its problems and notes."""

    plan: HostPlan | None = None
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()


def staging_bytes(cost: KVCost, bindings: Sequence[Binding]) -> int:
    """Return the size of each of the two buffers on the device through which copies pass. Any page or state fits."""
    widest = max(cost.bytes_per_token, cost.sliding.bytes_per_token if cost.sliding else 0)
    return max(_STAGING_BYTES, widest * cost.page_size, bytes_per_slot(bindings))


def choose_host_tier(
    settings: Settings,
    host: Host,
    layout: Layout,
    bindings: Sequence[Binding],
    memory: MemoryPlan,
    cost: KVCost,
    tokens: int,
) -> HostTier:
    """Give each cache group a host pool in proportion to its device pool. The first one there has `tokens`."""
    if not settings.enable_hierarchical_cache:
        unused = given_settings(settings, HICACHE_SETTINGS)
        return HostTier(notes=tuple(f"{flag(name)} has no effect without {flag(_OFF.setting)}" for name in unused))
    if settings.disable_radix_cache:
        message = "--enable-hierarchical-cache is a tier of the prefix cache, which --disable-radix-cache turns off"
        return HostTier(problems=(Problem(message, (Edit.drop("disable_radix_cache"), _OFF)),))
    if cost.state and not cost.state.track_interval:
        message = "--enable-hierarchical-cache needs a slot of recurrent state to spare, for a snapshot"
        return HostTier(problems=(Problem(message, (Edit.drop("max_mamba_cache_size"), _OFF)),))
    if not tokens:
        return HostTier()  # That the model does not fit has been reported.

    slots, slot_bytes = (cost.state.slots, cost.state.bytes_per_slot) if cost.state else (0, 0)
    on_device = cost.size(tokens) + slots * slot_bytes
    ratio = (
        settings.hicache_size * _GB / on_device if settings.hicache_size else settings.hicache_ratio or _DEFAULT_RATIO
    )
    pages, swa_pages = (int(ratio * each) // cost.page_size for each in (tokens, cost.sliding_tokens(tokens)))
    swa_bytes, slots = swa_pages * cost.sliding.bytes_per_token if cost.sliding else 0, int(ratio * slots)
    plan = HostPlan(
        pages=pages,
        swa_pages=swa_pages,
        state_slots=slots,
        size=(pages * cost.bytes_per_token + swa_bytes) * cost.page_size + slots * slot_bytes,
        write_back=settings.hicache_write_policy == "write_back",
        staging_bytes=staging_bytes(cost, bindings),
    )
    beside = memory.weights + memory.reserve + on_device if host.device.architecture == CPU else 0
    if problem := _too_small(settings, plan, cost) or _too_large(settings, plan, host, layout.local_ranks, beside):
        return HostTier(problems=(problem,))
    return HostTier(plan, notes=tuple(_notes(settings, plan, host, layout.local_ranks, ratio)))


def _sizing_flag(settings: Settings) -> str:
    if settings.hicache_size:
        return f"--hicache-size {settings.hicache_size:g}"
    return f"--hicache-ratio {settings.hicache_ratio or _DEFAULT_RATIO:g}"


def _too_small(settings: Settings, plan: HostPlan, cost: KVCost) -> Problem | None:
    lacking = {
        "a KV page": not plan.pages,
        "a sliding window": cost.sliding is not None and plan.swa_pages * cost.page_size < cost.sliding.window,
        "a recurrent state": cost.state is not None and not plan.state_slots,
    }
    if not any(lacking.values()):
        return None
    message = f"{_sizing_flag(settings)} leaves the host tier no room for {next(filter(lacking.get, lacking))}"
    return Problem(message, (Edit.drop("hicache_size" if settings.hicache_size else "hicache_ratio"), _OFF))


def _too_large(settings: Settings, plan: HostPlan, host: Host, ranks: int, beside: int) -> Problem | None:
    """Refuse a tier that does not fit in the host's memory, where each rank already takes `beside` bytes."""
    room = max(_USABLE * host.memory / ranks - beside, 0)
    if not host.memory or plan.size <= room:
        return None
    each = f" for each of {ranks} ranks" * (ranks > 1)
    message = (
        f"{_sizing_flag(settings)} makes a host tier of {size(plan.size)}{each}, but the host's "
        f"{size(host.memory)} of memory leave room for {size(room)}"
    )
    smaller = [Edit("hicache_size", float(whole))] if (whole := math.floor(room / _GB)) else []
    return Problem(message, (*smaller, _OFF))


def _notes(settings: Settings, plan: HostPlan, host: Host, ranks: int, ratio: float) -> Iterator[str]:
    if not host.memory:
        taken = f"{size(ranks * plan.size)} for {counted(ranks, 'rank')}"
        yield f"the host's memory is unknown, so it was not checked that the host tier fits: it pins {taken}"
    if settings.hicache_size and settings.hicache_ratio:
        yield "--hicache-ratio has no effect, since --hicache-size sets the host tier's size"
    if settings.hicache_write_policy == "write_through_selective":
        yield "--hicache-write-policy write_through_selective is taken as write_through, which writes every prefix"
    if ratio <= 1 and not plan.write_back:
        yield (
            "the host tier is no larger than the device's pool, so it mostly repeats what that holds; "
            "--hicache-write-policy write_back keeps older prefixes"
        )
