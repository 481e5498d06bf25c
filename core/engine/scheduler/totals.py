"""The scheduler's cumulative counters, which feed the server's metrics."""

from dataclasses import dataclass


@dataclass(slots=True)
class Totals:
    """Counts what a scheduler has done since start-up. The fields are documented in `Status`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    host_cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    decodes: int = 0
    decoded_tokens: int = 0

    def add_step(self, counts: list[int], decoding: int) -> None:
        """Count one step. `counts` has the tokens that each sampled request kept; the first `decoding` were decodes."""
        decoded = counts[:decoding]
        self.generated_tokens += sum(counts)
        self.decodes += decoding - decoded.count(0)
        self.decoded_tokens += sum(decoded)
