"""Finds out whether the model can answer anything at all. One NaN weight is enough for it to fail every request."""

import itertools
import logging
from collections.abc import Callable

from core.errors import RequestError
from core.messages import Request, StepOutput
from core.messages.sampling_params import SamplingParams
from core.server.client.occasional_log import OccasionalLog

logger = logging.getLogger(__name__)


class ModelHealth:
    """Sends trial prompts to a DP rank at start-up, and whenever the model fails a request there.

    Only the trials can mark a rank as broken, so a client that has found a prompt on which the model fails cannot take
    the server out of service. Any token that the rank generates clears the mark.
    """

    def __init__(self, dp_ranks: int, send: Callable[[int, list[Request]], None]) -> None:
        """`send` takes a DP rank, and the requests to run there."""
        self._dp_ranks = dp_ranks
        self._send = send
        self._ids = itertools.count(-1, -1)  # The requests of clients count up from 0.
        self._trial_tokens: list[int] = []
        self._trials: dict[int, int] = {}
        """The DP rank of each trial that is still running, by request id."""
        self._unproven: set[int] = set()
        """The DP ranks that have generated nothing since their latest trials were sent."""
        self._broken: dict[int, str] = {}
        """The cause of each broken DP rank's failure."""
        self._log_failure = OccasionalLog(logger, logging.ERROR)

    @property
    def is_trying(self) -> bool:
        return bool(self._trials)

    def start(self, vocab_size: int) -> None:
        """Try every DP rank. Each gets two different prompts, since a single token's embedding may be damaged."""
        self._trial_tokens = [vocab_size // 3, vocab_size // 2]
        for dp_rank in range(self._dp_ranks):
            self._try(dp_rank)

    def retry(self) -> None:
        """Try the broken DP ranks again, since new weights may have mended them."""
        for dp_rank in self._broken.keys() - self._trials.values():
            self._try(dp_rank)

    def check(self) -> None:
        """Raise a 503 `RequestError` if every DP rank is broken."""
        if len(self._broken) == self._dp_ranks:
            raise RequestError(f"the server can answer nothing: {self._broken[0]}", status=503)

    def record_failure(self, dp_rank: int, cause: str) -> None:
        """Log that the model failed a client's request, and find out whether it fails others too."""
        self._log_failure(f"A request failed: {cause}")
        if dp_rank not in self._trials.values() and dp_rank not in self._broken:
            self._try(dp_rank)

    def record_success(self, dp_rank: int) -> None:
        self._unproven.discard(dp_rank)
        if self._broken.pop(dp_rank, None):
            logger.warning("%s answers again", self._name(dp_rank))

    def read_trials(self, step: StepOutput) -> None:
        """Record the outcome of the trials that ended in this step."""
        for request_id in [each for each in self._trials if each in step.details and step.details[each].finish_reason]:
            dp_rank, failure = self._trials.pop(request_id), step.details[request_id].failure
            if not failure:
                self.record_success(dp_rank)
            elif dp_rank in self._unproven and dp_rank not in self._trials.values():
                self._broken[dp_rank] = failure
                effect = ", so its health checks fail" if len(self._broken) == self._dp_ranks else ""
                logger.error("%s can answer nothing%s: %s", self._name(dp_rank), effect, failure)

    def _try(self, dp_rank: int) -> None:
        params = SamplingParams(temperature=0, seed=0)
        trials = [Request(next(self._ids), [token], params, 1, []) for token in self._trial_tokens]
        self._trials |= {each.id: dp_rank for each in trials}
        self._unproven.add(dp_rank)
        self._send(dp_rank, trials)

    def _name(self, dp_rank: int) -> str:
        return f"DP rank {dp_rank}" if self._dp_ranks > 1 else "The server"
