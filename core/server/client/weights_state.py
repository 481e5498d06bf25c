"""What a trainer has done to the served model, as far as requests and health checks must know."""

from dataclasses import dataclass, field

from core.errors import RequestError
from core.messages.rollouts import Condition, PauseMode


@dataclass(slots=True)
class WeightsState:
    """The weights' version, the engine's last `Condition`, and whether a trainer is holding requests back."""

    version: str = "default"
    condition: Condition = field(default_factory=Condition)
    pause: PauseMode | None = None
    holds_arrivals: bool = False

    @property
    def settled_version(self) -> str | None:
        """The version that a request which arrives now will run on, or None while a trainer may yet change it."""
        return None if self.pause or self.holds_arrivals else self.version

    def check_usable(self) -> None:
        """Raise a 503 `RequestError` if the model cannot run. While a trainer is at work, requests wait instead."""
        if self.condition.unfit and not (self.pause or self.holds_arrivals):
            raise RequestError(self.condition.unfit, status=503)

    def check_health(self) -> None:
        """Raise a 503 `RequestError` if an update broke off, or was left incomplete. Released memory is no fault."""
        if self.condition.is_broken:
            raise RequestError(str(self.condition.unfit), status=503)
        if self.condition.is_incomplete:
            self.check_usable()
