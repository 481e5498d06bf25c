"""Times work on the device without waiting for it."""

import time

import torch


class DeviceTimer:
    """Measures how long the device takes for the work that is queued between the timer's creation and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._clock: list[int] = []
        self._mark()

    def stop(self) -> None:
        self._mark()

    def nanoseconds(self) -> int:
        """Return the measured time. The device must have finished the work."""
        if self._on_gpu:
            return int(self._events[0].elapsed_time(self._events[1]) * 1e6)
        return self._clock[1] - self._clock[0]

    def _mark(self) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            self._events.append(torch.cuda.current_stream().record_event(event))
        else:
            self._clock.append(time.perf_counter_ns())
