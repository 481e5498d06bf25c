"""Translates the `priority` that a client gives to what the scheduler takes."""

from msgspec import Struct

from core.errors import RequestError

_LEAST = -(2**63)


class Priorities(Struct, frozen=True, kw_only=True):
    """The flags of priority scheduling. They are not in the plan, because each request carries what they imply."""

    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    default_priority_value: int | None = None
    priority_scheduling_preemption_threshold: int = 10
    disable_priority_preemption: bool = False

    def scheduled(self, given: int | None) -> tuple[int, int | None]:
        """Return a request's `priority` and `preempts_below`. As in SGLang, one without a priority comes last."""
        if not self.enable_priority_scheduling:
            if given:
                raise RequestError("priority needs a server that has --enable-priority-scheduling", "priority")
            return 0, None
        if (value := self.default_priority_value if given is None else given) is None:
            return _LEAST, None
        priority = max(-value if self.schedule_low_priority_values_first else value, _LEAST + 1)
        below = max(priority - self.priority_scheduling_preemption_threshold, _LEAST + 1)
        return priority, None if self.disable_priority_preemption else below
