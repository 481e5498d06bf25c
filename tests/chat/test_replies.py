"""The reasoning and tool-call parsers, on replies that are split into chunks at any point."""

# ruff: noqa: RUF001

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.chat.dialect import TOOL_FORMATS
from core.chat.names import AUTO, NONE, TOOL_CALL_PARSERS
from core.chat.reasoning import Thinking
from core.chat.reply import ReplyParser
from tests.support.chat import WRITERS

NAMES = ["f", "f.g"]
every_format = pytest.mark.parametrize("name", TOOL_FORMATS)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)

cuts = st.randoms(use_true_random=True)
words = st.lists(st.sampled_from(["a", "é 好", " ", "\n", "<", '"', "\\", "}", "`", "</", "<th"]), max_size=5).map(
    "".join
)
values = words | st.sampled_from([0, -1.5, None, True, [], [1, "]"], {"k": {"": "}"}}])
some_calls = st.lists(
    st.tuples(st.sampled_from(NAMES), st.dictionaries(st.sampled_from(["x", "name", "y z"]), values)),
    min_size=1,
    max_size=3,
)


def parse(name, pieces, thinking=Thinking.OFF, names=NAMES):
    parser = ReplyParser(thinking, TOOL_FORMATS[name], names)
    parts = [parser.feed(piece, final=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def however_cut(name, text, rng, thinking=Thinking.OFF, names=NAMES):
    whole = parse(name, [text], thinking, names)
    assert parse(name, [*text, ""], thinking, names) == whole
    for count in (1, 2, 8):
        places = [0, *sorted(rng.randint(0, len(text)) for _ in range(count)), len(text)]
        assert parse(name, [text[start:end] for start, end in pairwise(places)], thinking, names) == whole
    return whole


def wreckage(name):
    """Generate a random mix of whole calls, partial calls, calls missing a character, stray markers and words."""
    blocks = some_calls.map(WRITERS[name])
    damaged = st.builds(lambda text, a, b: text[: a % len(text)] + text[b % len(text) :], blocks, *[st.integers(0)] * 2)
    markers = st.sampled_from([*TOOL_FORMATS[name].markers, "<think>", "</think>", "{"])
    return st.lists(blocks | damaged | markers | words, max_size=5).map("".join)


def test_every_name_that_planning_accepts_has_a_format():
    assert {*TOOL_FORMATS, AUTO, NONE} == set(TOOL_CALL_PARSERS)


@every_format
@seeded
@given(thought=words, lead=words, calls=some_calls, rng=cuts)
def test_reasoning_content_and_calls_come_back_as_they_were_written(name, thought, lead, calls, rng):
    block = ("<|python_tag|>" if name == "llama3" and lead.strip() else "") + WRITERS[name](calls)
    text = f"<think>\n{thought}\n</think>\n\n{lead}\n\n{block}"
    for thinking in (Thinking.OPTIONAL, Thinking.BEGUN):
        assert however_cut(name, text, rng, thinking) == (thought.strip("\n"), lead.lstrip("\n").rstrip(), calls)


@every_format
@seeded
@given(data=st.data(), thinking=st.sampled_from(Thinking), rng=cuts)
def test_any_text_gives_the_same_result_however_it_is_chunked(name, data, thinking, rng):
    however_cut(name, data.draw(wreckage(name)), rng, thinking)


@every_format
@seeded
@given(data=st.data(), rng=cuts)
def test_text_without_a_call_to_a_known_function_is_all_content(name, data, rng):
    text = data.draw(wreckage(name))
    assert however_cut(name, text, rng, names=["other"]) == ("", text, [])


@pytest.mark.parametrize("name", sorted(TOOL_FORMATS.keys() - {"llama3"}))
@seeded
@given(calls=some_calls, length=st.integers(0), after=words, rng=cuts)
def test_a_call_that_breaks_off_is_content_and_the_next_is_still_read(name, calls, length, after, rng):
    whole = WRITERS[name]([("f", {"x": 1})])
    broken = whole[: length % whole.index("1")] + "!"
    text = f"{broken}{WRITERS[name](calls)}{after}"
    _, content, read = however_cut(name, text, rng)
    assert read == calls
    assert content.replace("\n", "") == (broken + after).rstrip().replace("\n", "")


@seeded
@given(text=wreckage("qwen"), thinking=st.sampled_from(Thinking), rng=cuts)
def test_splitting_off_the_reasoning_loses_only_its_tags_and_white_space(text, thinking, rng):
    reasoning, content, _ = however_cut("qwen", text, rng, thinking, names=[])
    openings, closings = ["", "<think>"], ["", "</think>"]
    candidates = [opening + reasoning + closing + content for opening in openings for closing in closings]
    assert "".join(text.split()) in ["".join(each.split()) for each in candidates]


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (Thinking.BEGUN, "why</think>so", ("why", "so")),
        (Thinking.BEGUN, "cut off</thi", ("cut off</thi", "")),
        (Thinking.BEGUN, "a</think>b</think>c", ("a", "b</think>c")),
        (Thinking.OPTIONAL, "\nsay <think>a</think>", ("", "\nsay <think>a</think>")),
        (Thinking.OPTIONAL, "<thi", ("", "<thi")),
        (Thinking.OFF, "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_where_reasoning_begins_and_ends(thinking, text, expected):
    assert parse("qwen", [text], thinking)[:2] == expected


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen", '<tool_call>{"arguments":{"x":"</tool_call>"},"name":"f"}</tool_call>', {"x": "</tool_call>"}),
        ("qwen", '<tool_call>\n{"name": "f", "arguments": "{\\"x\\": 1}"}\n</tool_call>', {"x": 1}),
        ("qwen", '<tool_call>\n{"name": "f"}\n', {}),
        ("llama3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"x": 1}}', {"x": 1}),
        ("deepseekv32", '<｜DSML｜function_calls><｜DSML｜invoke name="f">\n{"x": 1}\n</｜DSML｜invoke>', {"x": 1}),
    ],
)
def test_common_deviations_from_the_format_are_parsed(name, text, arguments):
    assert parse(name, [*text]) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    "arguments", ["[1]", '{"x": NaN}', '{"x": "\\ud83d"}', '{}, "more": 1', '{"x": ' + "[" * 10**5]
)
def test_arguments_that_a_client_could_not_read_make_no_call(arguments):
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    assert parse("qwen", [text]) == ("", text, [])


def test_a_stream_holds_back_only_ambiguous_text():
    parser = ReplyParser(Thinking.BEGUN, TOOL_FORMATS["qwen"], NAMES)
    pieces = ["Hm\n</", "think>So <", "b> <tool_call>", '{"name": "f"}</tool', "_call>"]
    parts = [parser.feed(piece, final=False) for piece in pieces]
    seen = [(part.reasoning, part.content, len(part.calls)) for part in parts]
    assert seen == [("Hm", "", 0), ("", "So", 0), ("", " <b>", 0), ("", "", 0), ("", "", 1)]
