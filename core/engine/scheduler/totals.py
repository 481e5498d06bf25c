from dataclasses import dataclass


@dataclass(slots=True)
class Totals:
    """What a scheduler has done since start-up. `Status` says what each one counts."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    decodes: int = 0
    decoded_tokens: int = 0

    def add_step(self, counts: list[int], decoding: int) -> None:
        """Takes the tokens that each sampled row kept. The first `decoding` rows were decoded."""
        decoded = counts[:decoding]
        self.generated_tokens += sum(counts)
        self.decodes += decoding - decoded.count(0)
        self.decoded_tokens += sum(decoded)
