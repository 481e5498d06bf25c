"""`Duration`, a time that remembers what it was spent on."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Duration:
    """Seconds, divided by what the GPU was waiting for."""

    weights: float = 0
    kv: float = 0
    """Reading the KV cache, and recurrent state."""
    arithmetic: float = 0
    collectives: float = 0
    launches: float = 0
    """Starting kernels, and waiting for the host."""

    def __add__(self, other: "Duration") -> "Duration":
        return Duration(
            self.weights + other.weights,
            self.kv + other.kv,
            self.arithmetic + other.arithmetic,
            self.collectives + other.collectives,
            self.launches + other.launches,
        )

    def __mul__(self, by: float) -> "Duration":
        return Duration(
            self.weights * by, self.kv * by, self.arithmetic * by, self.collectives * by, self.launches * by
        )

    @property
    def seconds(self) -> float:
        return self.weights + self.kv + self.arithmetic + self.collectives + self.launches

    @property
    def bound(self) -> str:
        """The name of the largest part."""
        parts = {"weights": self.weights, "KV": self.kv, "arithmetic": self.arithmetic}
        parts |= {"collectives": self.collectives, "launches": self.launches}
        return max(parts, key=parts.__getitem__)
