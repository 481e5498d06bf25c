"""Failures with a cause that the user can act on. They are shown as a message, never as a traceback."""


class CoreError(Exception):
    """The base of every such failure."""


class UsageError(CoreError, ValueError):
    """A flag or keyword has no meaning, or a value that it cannot take."""


class CheckpointError(CoreError):
    """A model's files are missing, damaged or describe something that cannot be served."""


class RefusedError(CoreError):
    """Negotiation found no valid stack. The message is the whole report."""


class ProbeError(CoreError):
    """A chosen backend crashed, or disagreed with the reference, on its trial run."""

    def __init__(self, message: str, backend: str) -> None:
        super().__init__(message)
        self.backend = backend
        """As `--exclude-backend` takes it: KIND:NAME."""


class RequestError(CoreError, ValueError):
    """One request cannot be served; no other is affected."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class PeerLostError(CoreError):
    """Another rank did not do its part."""
