"""How long requests that arrive at random wait for each other's prompts."""

from dataclasses import dataclass

from core.planning.estimate.duration import Duration


@dataclass(frozen=True, slots=True)
class Traffic:
    """The mean step of a lane in which requests arrive as fast as they end."""

    plain: Duration
    """A step that only decodes."""
    mixed: Duration
    """A step that also has prompt chunks."""
    share: float
    """The share of the steps that are mixed."""
    arrivals: float
    """The requests that arrive in a step."""
    prompt_chunks: float
    """A prompt's tokens over the chunk size."""
    groups: int
    decoding: float
    """The chance that an arrival finds a request decoding."""

    @property
    def step(self) -> Duration:
        return self.plain * (1 - self.share) + self.mixed * self.share

    @property
    def chunks_used(self) -> float:
        """The share of the time for which each DP-attention group's chunks are full."""
        return self.arrivals * self.prompt_chunks / self.groups * self.mixed.seconds / self.step.seconds

    @property
    def time_used(self) -> float:
        """The share of the time that prompts add to the steps."""
        return max(1 - self.plain.seconds / self.step.seconds, 0)

    @property
    def per_prompt(self) -> Duration:
        """What one prompt adds to the steps."""
        return (self.mixed - self.plain) * (self.share / self.arrivals)

    def wait_for_chunks(self, own: Duration) -> Duration:
        """Return the wait for the step under way, and then in an M/D/1 queue of prompts that each take `own`."""
        plain, mixed, used = self.plain, self.mixed, self.chunks_used
        under_way = plain * ((1 - self.share) * plain.seconds * self.decoding) + mixed * (self.share * mixed.seconds)
        return under_way * (0.5 / self.step.seconds) + own * (used / (2 * (1 - used)))

    def wait_for_time(self) -> Duration:
        """Return the wait if chunks have room, so that each step takes all who came during the last (gated service).

        A long step then makes the next one long. A request waits for the rest of one, for the prompts that came before
        it, and for those that came later and fit in its chunk.
        """
        used = self.time_used
        rest = self.per_prompt * (used / (2 * (1 - used**2))) + self.plain * (self.decoding / (2 * (1 - used)))
        room = self.per_prompt * (0.5 / self.prompt_chunks)
        return rest * (1 + used) + min(rest * used, room, key=lambda each: each.seconds)

    def backlog_after(self, waited: Duration) -> Duration:
        """Return what a reply loses to the prompts that queued behind its own, and to those that come meanwhile."""
        used = self.time_used
        return self.per_prompt * (waited.seconds * self.arrivals / self.step.seconds / self.groups / (1 - used))
