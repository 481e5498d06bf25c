import contextvars
import json
import logging
import sys

from core.utils.logs import REQUEST_ID, JSONFormatter, TextFormatter

FORGERY = '%s {x} "\n1970-01-01T00:00:00.000Z ERROR   forged\r\x1b[2J\x9b\u2028'


def formatted(formatter):
    try:
        raise ValueError(FORGERY)
    except ValueError:
        record = logging.LogRecord("core.x", logging.WARNING, "", 0, "Got %s", (FORGERY,), sys.exc_info())
    record.created = 86400.25
    context = contextvars.copy_context()
    context.run(REQUEST_ID.set, "abc")
    return context.run(formatter.format, record)


def test_text_in_a_message_or_an_exception_cannot_pass_for_an_entry():
    first, *others = formatted(TextFormatter()).splitlines()
    assert first == '1970-01-02T00:00:00.250Z WARNING [abc] Got %s {x} "'
    assert others and all(line.startswith("  ") and line.isprintable() for line in others)


def test_a_json_entry_is_one_line_that_holds_the_text_unchanged():
    entry = json.loads(line := formatted(JSONFormatter()))
    assert line.isascii() and line.isprintable()
    assert entry.pop("exception").endswith(f"ValueError: {FORGERY}")
    about = {"time": "1970-01-02T00:00:00.250Z", "level": "WARNING", "logger": "core.x", "request_id": "abc"}
    assert entry == about | {"message": f"Got {FORGERY}"}
