"""Errors whose cause the user can act on. The command line prints them as a message, never as a traceback."""


class CoreError(Exception):
    """The base class of core's errors. Its message names a cause that the user can act on."""


class UsageError(CoreError, ValueError):
    """A command-line flag or an `Engine` keyword is unknown, or has an invalid value."""


class CheckpointError(CoreError):
    """A model's files are missing or damaged, or describe a model that cannot be served."""


class RefusedError(CoreError):
    """Planning found no valid configuration for this model, host and flags. The message is the full report."""


class ProbeError(CoreError):
    """A chosen backend crashed, or disagreed with the reference, in its probe: the trial run before weights load.

    Args:
        message: What went wrong.
        backend: The backend that failed, as `KIND:NAME`.
    """

    def __init__(self, message: str, backend: str) -> None:
        super().__init__(message)
        self.backend = backend
        """The backend that failed, as `KIND:NAME`, which is the form that `--exclude-backend` takes."""


class RequestError(CoreError, ValueError):
    """One request is invalid or cannot be served. Other requests are not affected.

    Args:
        message: What is wrong with the request.
        param: The request field at fault, if there is one.
        status: The HTTP status for this error.
    """

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        """The name of the request field at fault, such as `"temperature"`, or None if no single field is."""
        self.status = status
        """The HTTP status that the server responds with: 4xx for a bad request, 5xx if the server cannot serve it."""


class PeerLostError(CoreError):
    """Another rank died or stopped responding, so communication between the ranks failed."""


CONTEXT_OVERFLOW = "maximum context length"
"""The words by which an error from `context_overflow` is recognized."""


def context_overflow(context_length: int, excess: str, param: str = "prompt") -> RequestError:
    """Return the error for a request that is longer than the context. `excess` says what does not fit.

    It opens with OpenAI's words, which clients such as LiteLLM look for before they shorten a conversation.
    """
    return RequestError(f"This model's {CONTEXT_OVERFLOW} is {context_length} tokens, but {excess}", param)
