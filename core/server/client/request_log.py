"""The request log of `--log-requests`.

Entries are ASCII-only JSON, so that a prompt cannot forge a log line or send escape codes to a terminal.
"""

import logging
from contextlib import suppress

import msgspec

from core.errors import RequestError
from core.server.client.job import Job
from core.text.frontend import Frontend
from core.utils.logs import with_fields

logger = logging.getLogger(__name__)


def enable(wanted: bool) -> None:
    """Turn the request log on or off, independently of `--log-level`."""
    logger.setLevel(logging.INFO if wanted else logging.WARNING)


def arrived(job: Job, frontend: Frontend) -> None:
    """Log the `rid`, sampling parameters and prompt of each sequence in a new job."""
    if not logger.isEnabledFor(logging.INFO):
        return
    for generation, name in zip(job.generations, job.names, strict=True):
        request = generation.request
        fields = {"rid": name, "params": msgspec.to_builtins(request.params), "prompt": request.prompt}
        with suppress(RequestError):  # Without a tokenizer, log the token ids.
            fields["prompt"] = frontend.tokenizer.decode(request.prompt, skip_special_tokens=False)
        logger.info("Received", extra=with_fields(fields, job.request_id))


def ended(job: Job, name: str, outcome: str, seconds: float) -> None:
    """Log a sequence's outcome and duration."""
    if logger.isEnabledFor(logging.INFO):
        fields = {"rid": name, "outcome": outcome, "seconds": round(seconds, 3)}
        logger.info("Ended", extra=with_fields(fields, job.request_id))
