"""`Gate`, the interface through which work in the background delays a request's admission."""

from typing import Protocol


class Gate(Protocol):
    """Holds requests back while something is prepared for them, such as a grammar or their KV.

    Every rank runs its own scheduler, and their work finishes at different times. So a gate lets a request pass only in
    `release_ready`, and only once the ranks of its DP-attention group agree, by `Group.unanimous`.
    """

    @property
    def idle(self) -> bool:
        """Whether there is no work to poll. It must be the same on every rank."""

    @property
    def held(self) -> int:
        """The number of requests that wait here, and that the scheduler does not count as waiting."""

    def release_ready(self) -> None:
        """Let pass the requests that are ready on every rank. This runs before each step is scheduled."""

    def forget(self, request_id: int) -> None:
        """Drop a request that has been aborted. An unknown id is ignored."""

    def wait_briefly(self) -> None:
        """Wait a moment for unfinished work, if there is any, so that an engine with no step to run does not spin."""
