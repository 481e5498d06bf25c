"""The scheduler's handling of more adapters than slots, against a simulated device."""

import random
from types import SimpleNamespace

from msgspec.structs import replace

from core.engine.cache.adapter_slots import AdapterSlots
from core.engine.scheduler.scheduler import Scheduler
from tests.support.simulation import NO_FAULTS, ROWS, Device, make_plan, make_request


def limits(slots, pinned=()):
    return SimpleNamespace(slots=slots, adapters=[SimpleNamespace(id=each, pinned=True) for each in pinned])


def use(slots, adapter):
    slot = slots.acquire(adapter)
    slots.release(adapter)
    return slot


def test_the_least_recently_used_adapter_gives_way_unless_it_is_pinned_or_busy():
    slots = AdapterSlots(limits(3, pinned=[1]))
    assert [use(slots, each) for each in (1, 2, 3, 2, 4, 1)] == [0, 1, 2, 1, 2, 0]
    assert (slots.acquire(5), slots.acquire(6)) == (1, 2)
    assert [slots.has_room(each) for each in (0, 1, 5, 7)] == [True, True, True, False]
    slots.unload(1)
    assert use(slots, 7) == 0


def test_pins_never_hold_every_slot():
    slots = AdapterSlots(limits(2, pinned=[1, 2]))
    use(slots, 1), use(slots, 2)
    assert slots.has_room(3)


def test_requests_overtake_one_without_a_slot_but_cannot_starve_it():
    plan = make_plan()
    plan.lora = limits(1)
    scheduler, device, admitted = Scheduler(plan, 200), Device(plan, 200, random.Random(0)), []
    for number, adapter in enumerate([1, 2, *[1] * 4 * ROWS]):
        scheduler.add(replace(make_request(number, [1, 2], 4 + number % 3), adapter=adapter))
    while step := scheduler.schedule():
        admitted += [each.adapter for each in step.admissions]
        assert len({each.sequence.request.adapter for each in scheduler._running.values()}) == 1
        scheduler.commit(device.run(step), NO_FAULTS)
    assert scheduler.idle and admitted.index(2) == 1 + ROWS
