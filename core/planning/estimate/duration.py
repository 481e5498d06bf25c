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
    http: float = 0
    """Waiting for the HTTP process."""

    def __add__(self, other: "Duration") -> "Duration":
        return Duration(
            self.weights + other.weights,
            self.kv + other.kv,
            self.arithmetic + other.arithmetic,
            self.collectives + other.collectives,
            self.launches + other.launches,
            self.http + other.http,
        )

    def __sub__(self, other: "Duration") -> "Duration":
        return self + other * -1

    def __mul__(self, by: float) -> "Duration":
        return Duration(
            self.weights * by,
            self.kv * by,
            self.arithmetic * by,
            self.collectives * by,
            self.launches * by,
            self.http * by,
        )

    @property
    def seconds(self) -> float:
        return self.weights + self.kv + self.arithmetic + self.collectives + self.launches + self.http

    @property
    def bound(self) -> str:
        """The name of the largest part."""
        parts = {"weights": self.weights, "KV": self.kv, "arithmetic": self.arithmetic}
        parts |= {"collectives": self.collectives, "launches": self.launches, "the HTTP process": self.http}
        return max(parts, key=parts.__getitem__)
