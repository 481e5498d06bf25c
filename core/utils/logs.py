"""The server's log: one entry a line on stderr, as text or JSON, with its time, its level and its request's id."""

import json
import logging
import re
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The `X-Request-Id` of the HTTP request that the current task is answering."""
UNPREFIXED = {"unprefixed": True}
"""The `extra` of an entry that scripts match from the start of its line, so that the text format adds nothing to it."""

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def configure(level: str, log_format: str) -> None:
    """Send this process's log to stderr. `level` applies to core's own entries; libraries log from warnings up."""
    handler = logging.StreamHandler()
    handler.setFormatter(JSONFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("core").setLevel(level.upper())
    if log_format == "json":
        logging.captureWarnings(True)


def current_format() -> str | None:
    """Return the format that `configure` has set, or None in a process that has not called it."""
    formatters = (handler.formatter for handler in logging.root.handlers)
    return next((each.name for each in formatters if isinstance(each, TextFormatter | JSONFormatter)), None)


def always(text: str, level: int = logging.INFO) -> None:
    """Log what would otherwise be printed, such as progress, and so is shown at any log level."""
    logging.root.handle(logging.root.makeRecord("core", level, "", 0, text, (), None))


def with_fields(fields: Mapping[str, Any], request_id: str | None) -> dict[str, Any]:
    """Return the `extra` of an entry that carries data. As text, it is the message and then one JSON object."""
    return {"fields": fields, "request_id": request_id}


def escape_controls(text: str) -> str:
    """Spell out each control character but the tab and the newline, so that a terminal shows it and does not obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class TextFormatter(logging.Formatter):
    """Formats `TIME LEVEL [REQUEST_ID] message`. Further lines are indented, so that none passes for an entry."""

    name = "text"

    def format(self, record: logging.LogRecord) -> str:
        message, request_id = escape_controls(super().format(record)).replace("\n", "\n  "), _request_id(record)
        if fields := vars(record).get("fields"):
            return f"{message} {json.dumps({**fields, 'time': _time(record), 'request_id': request_id})}"
        if vars(record).get("unprefixed"):
            return message
        return f"{_time(record)} {record.levelname:7} {f'[{request_id}] ' if request_id else ''}{message}"


class JSONFormatter(logging.Formatter):
    """Formats each entry as one object of ASCII JSON."""

    name = "json"

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if request_id := _request_id(record):
            entry["request_id"] = request_id
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | vars(record).get("fields", {}))


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _request_id(record: logging.LogRecord) -> str | None:
    """Return the id that an entry names, or else that of the task which is logging it."""
    named: str | None = vars(record).get("request_id")
    return named or REQUEST_ID.get()
