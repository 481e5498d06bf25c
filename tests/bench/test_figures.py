"""The load generator's requests and its statistics on replies, tested without a real clock."""

import json
from array import array
from collections import Counter

import pytest

from core.bench.client import Run, Target
from core.bench.figures import as_lines, summarize
from core.bench.replies import Reply, ReplyError, ReplyReader
from core.bench.workload import Workload

USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": None}}


def events(*payloads, end="\n\n"):
    return [f"data: {json.dumps(each, ensure_ascii=False)}{end}".encode() for each in payloads]


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def read(pieces):
    reader = ReplyReader()
    for moment, piece in enumerate(pieces):
        reader.feed(piece, moment)
    return reader.reply()


@pytest.mark.parametrize("end", ["\n\n", "\r\n\r\n"])
def test_the_first_token_is_not_the_role_chunk_and_a_stream_may_be_split_anywhere(end):
    chunks = delta(role="assistant", content=""), delta(content="é"), delta("length", content="b"), USAGE
    pieces = [b": ping\n\n", *events(*chunks, end=end), b"data: [DONE]\n\n"]
    assert read(pieces) == Reply(5, 2, 0, array("d", [2, 3]))
    assert len(read(bytes([each]) for each in b"".join(pieces)).chunk_times) == 2


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        (events(delta(content="a"), USAGE), "without a finish_reason"),
        (events(delta("stop")), "include_usage"),
        (events(delta(content="a"), {"error": {"message": "the engine\n\x1b[2J died"}}), r"^the engine \[2J died$"),
        ([b"data: <html>\n"], "not in OpenAI's format"),
    ],
)
def test_a_reply_that_is_not_whole_is_a_failure(pieces, cause):
    with pytest.raises(ReplyError, match=cause):
        read(pieces)


def test_figures_of_a_known_run():
    replies = [Reply(10, 5, 4, array("d", [first, first + 0.1, first + 0.4])) for first in (0.1, 0.2, 0.6)]
    figures = summarize(Run("m", 2.0, [*replies, Reply(10, 1, 0, array("d", [0.3]))], Counter(busy=2)))
    assert figures.per_second == {"requests": 2, "input_tokens": 20, "output_tokens": 8}
    assert figures.latency_ms["first_token"] == pytest.approx(
        {"mean": 300, "p50": 250, "p90": 510, "p99": 591, "max": 600}
    )
    assert [figures.latency_ms[each]["p50"] for each in ("per_token", "between_chunks", "whole_request")] == (
        pytest.approx([100, 200, 550])
    )
    lines = list(as_lines(figures))
    assert lines[:2] == ["4 of 6 requests succeeded in 2.00 s", "  2 failed: busy"]
    assert ["input", "tokens", "40", "20.0", "(12", "cached)"] in [line.split() for line in lines]


def test_a_seed_fixes_the_prompts_whatever_the_rate():
    shape = {"requests": 400, "concurrency": 1, "input_tokens": (2, 4), "output_tokens": (1, 3), "shared_prefix": 6}
    at_once, spread = (list(Workload(**shape, rate=rate).draw("m", "1")) for rate in (None, 50))
    assert [each.body for each in at_once] == [each.body for each in spread]
    assert at_once[-1].arrival == 0 and spread[-1].arrival == pytest.approx(8, rel=0.15)
    prompts = [each.body["prompt"] for each in at_once]
    assert {len(each) for each in prompts} == {8, 9, 10} and len({tuple(each[:6]) for each in prompts}) == 1
    assert {each.body["max_tokens"] for each in at_once} == {1, 2, 3}
    assert next(Workload(**shape).draw("m", "2")).body["prompt"][:6] != prompts[0][:6]


@pytest.mark.parametrize(
    ("given", "base"),
    [
        (" localhost:8000 ", "http://localhost:8000/v1"),
        ("https://[::1]/v1/", "https://[::1]/v1"),
        ("http://localhost/team/v1/chat/completions", "http://localhost/team/v1"),
        ("localhost/v1/completions", "http://localhost/v1"),
    ],
)
def test_urls_as_people_write_them(given, base):
    assert Target(given).base == base
