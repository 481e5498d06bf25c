"""What `--log-requests` writes: lines of JSON in ASCII, so that no prompt can forge a line or move a cursor."""

import json
import logging
from contextlib import suppress

import msgspec

from core.errors import RequestError
from core.server.client.job import Job
from core.text.frontend import Frontend

logger = logging.getLogger(__name__)


def enable(wanted: bool) -> None:
    """No `--log-level` turns it on or off."""
    logger.setLevel(logging.INFO if wanted else logging.WARNING)


def arrived(job: Job, frontend: Frontend) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    for generation, name in zip(job.generations, job.names, strict=True):
        request = generation.request
        fields = {"rid": name, "params": msgspec.to_builtins(request.params), "prompt": request.prompt}
        with suppress(RequestError):  # There is no tokenizer.
            fields["prompt"] = frontend.tokenizer.decode(request.prompt, skip_special_tokens=False)
        logger.info("Received %s", json.dumps(fields))


def ended(name: str, outcome: str, seconds: float) -> None:
    if logger.isEnabledFor(logging.INFO):
        logger.info("Ended %s", json.dumps({"rid": name, "outcome": outcome, "seconds": round(seconds, 3)}))
