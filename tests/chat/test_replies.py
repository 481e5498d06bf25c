"""The reasoning and tool-call parsers, on replies that are split into chunks at any point."""

# ruff: noqa: RUF001

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.api.chat import CallDelta, CallEnd, CallStart, Reasoning, ReasoningFormat, Text
from core.chat.reasoning import Thinking
from core.chat.reply import Parsed, ReplyParser
from tests.support.chat import TOOL_FORMATS, WRITERS

SCHEMA = {"properties": {"name": {"type": "string"}}}
NAMES = ["f", "f.g"]
every_format = pytest.mark.parametrize("name", TOOL_FORMATS)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)

cuts = st.randoms(use_true_random=True)
words = st.lists(st.sampled_from(["a", "é 好", " ", "\n", "<", '"', "\\", "}", "`", "</", "<th"]), max_size=5).map(
    "".join
)
values = st.sampled_from([0, -1.5, None, True, [], [1, "]"], {"k": {"": "}"}}])
some_calls = st.lists(
    st.tuples(st.sampled_from(NAMES), st.fixed_dictionaries({}, optional={"x": values, "name": words, "y-z": values})),
    min_size=1,
    max_size=3,
)


def events_of(name, pieces, thinking=Thinking.OFF, names=NAMES, schema=SCHEMA, final=True):
    parser = ReplyParser(thinking, ReasoningFormat(), TOOL_FORMATS[name], dict.fromkeys(names, schema))
    return [each for piece in pieces for each in parser.feed(piece, final=False)] + parser.feed("", final)


def parse(name, pieces, thinking=Thinking.OFF, names=NAMES, schema=SCHEMA):
    parsed = Parsed.of(events_of(name, pieces, thinking, names, schema))
    return parsed.reasoning, parsed.content, [(call.name, json.loads(call.arguments)) for call in parsed.calls]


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


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv31", "deepseekv32", "kimi_k2", "mistral", "qwen"])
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
        ("mistral", '[TOOL_CALLS]f[ARGS]{"x": 1}', {"x": 1}),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}', {"x": 1}),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "a1b2c3d4e"}]', {"x": 1}),
        ("qwen3_coder", "<tool_call><function=f><parameter=name>a</parameter></function></tool_call>", {"name": "a"}),
        ("glm47", "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", {"x": 1}),
        ("pythonic", r"[f(x = (1e2, true,), name='\xe9\'\d\ud83d\ude00',)]", {"x": [100, True], "name": "é'\\d😀"}),
        ("pythonic", '[f(name="""a\n"b" c""")]', {"name": 'a\n"b" c'}),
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


@pytest.mark.parametrize(
    "text", ["[f(1)]", "[f(x=g())]", "[f(x=inf)]", "[f(x={1: 2})]", "[f(x=" + "[" * 5000, "[1, 2]"]
)
def test_python_that_is_not_keywords_and_literals_makes_no_call(text):
    assert parse("pythonic", [text]) == ("", text, [])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm", "minimax-m2"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "string"}, '"quoted"\n', '"quoted"\n'),
        ({"type": "integer"}, "3", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "10", "10"),
        ({"$ref": "#/$defs/loop"}, "10", 10),
        ({"type": {}, "anyOf": 1, "enum": 2}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_a_raw_value_its_type(name, schema, text, value):
    root = {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    assert parse(name, WRITERS[name]([("f", {"x": text})]), schema=root) == ("", "", [("f", {"x": value})])


def test_a_stream_holds_back_only_ambiguous_text():
    parser = ReplyParser(Thinking.BEGUN, ReasoningFormat(), TOOL_FORMATS["qwen"], {"f": {}})
    pieces = ["Hm\n</", "think>So <", "b> <tool_call>", '{"name": "f", "arguments": {"x', '": 1}}</tool', "_call>!"]
    assert [parser.feed(piece, final=False) for piece in pieces] == [
        [Reasoning("Hm")],
        [Text("So")],
        [Text(" <b>")],
        [CallStart("f"), CallDelta('{"x')],
        [CallDelta('": 1')],
        [CallDelta("}"), CallEnd(), Text(" !")],
    ]


@every_format
def test_a_long_argument_is_sent_as_it_comes(name):
    text = WRITERS[name]([("f", {"name": "one two three"})])
    start, *deltas = events_of(name, text[: text.index("three")], final=False)
    assert (start, "".join(each.arguments for each in deltas)) == (CallStart("f"), '{"name": "one two')


@every_format
def test_a_call_that_is_cut_off_anywhere_is_either_whole_or_not_valid_json(name):
    arguments = {"x": {"k": 1}, "name": "a"}
    text = WRITERS[name]([("f", arguments)])
    for length in range(len(text)):
        events = events_of(name, text[:length])
        sent = "".join(each.arguments for each in events if isinstance(each, CallDelta))
        if CallEnd() in events:
            assert json.loads(sent) == arguments
        else:
            assert Parsed.of(events).content == text[:length] and (CallEnd(complete=False) in events) == bool(sent)
            with pytest.raises(ValueError):
                json.loads(sent)


@every_format
def test_calls_end_unclosed_reasoning_unless_the_model_goes_on_reasoning(name):
    calls = [("f", {"x": 1}), ("f.g", {})]
    block = "<|python_tag|>" * (name == "llama3") + WRITERS[name](calls)
    assert parse(name, f"Hm {TOOL_FORMATS[name].opening} so.\n{block}\n", Thinking.BEGUN) == (
        f"Hm {TOOL_FORMATS[name].opening} so.",
        "",
        calls,
    )
    assert parse(name, f"Maybe {block}\n</think>No.", Thinking.BEGUN) == (f"Maybe {block}", "No.", [])
    assert parse(name, f"Maybe {block} or", Thinking.BEGUN) == (f"Maybe {block} or", "", [])
