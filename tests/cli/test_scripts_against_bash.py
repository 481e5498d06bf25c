"""Generated launch scripts: `--command` must find the arguments that bash passes, when bash really runs them."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.cli.pasted import UNSET, read_pasted

RECORDER = "python3() { shift 2; printf '%s\\0' \"$@\"; }\n"
START = "A=1; B='x y'; C=; N=4; L=(p 'q r')\n"

names = st.sampled_from("ABC")
literals = st.sampled_from(["2", "m", "a/b.c", "--tp", "x=1", "é", "8k"])
in_quotes = st.one_of(literals, st.sampled_from([" ", "a b", "# no", "it is", '\\"', "\\$A", ";", "(", "'"]))


def formatted(template, *parts):
    return st.tuples(*parts).map(lambda each: template.format(*each))


expansions = st.one_of(
    formatted("${{{}}}", names),
    formatted("${{{}{}{}}}", names, st.sampled_from([":-", "-", ":=", ":+", "+"]), literals),
    formatted("${{{}{}}}", names, st.sampled_from(["%/*", "##*/", "%.c", "#a"])),
    formatted("$((N {} {}))", st.sampled_from("+-*/%"), st.integers(1, 9)),
)
pieces = st.one_of(
    literals,
    expansions,
    st.lists(st.one_of(in_quotes, expansions), max_size=3).map(lambda each: f'"{"".join(each)}"'),
    st.sampled_from(["''", "'$A # b'", "'{\"k\": 1}'", "a\\ b"]),
)
values = st.lists(pieces, min_size=1, max_size=3).map("".join)
words = st.one_of(values, formatted("${}", names), st.sampled_from(['"${L[@]}"', "${L[@]}", '"${L[*]}"', '"${L[0]}"']))
conditions = st.one_of(
    formatted('[ {} "${}" ]', st.sampled_from(["-z", "-n"]), names),
    formatted('[ "${}" {} "{}" ]', names, st.sampled_from(["=", "!="]), literals),
    formatted('[[ "${}" == {} ]]', names, st.sampled_from(["x*", "1", '"x y"'])),
    formatted('[ "$N" {} {} ]', st.sampled_from(["-eq", "-gt", "-le"]), st.integers(3, 5)),
    st.sampled_from(["true", "false"]),
)
simple = st.one_of(
    formatted("{}{}{}{}", st.sampled_from(["", "export "]), names, st.sampled_from(["=", "+="]), values),
    formatted("L{}({})", st.sampled_from(["=", "+="]), st.lists(words, max_size=3).map(" ".join)),
    formatted(': "${{{}:={}}}"', names, literals),
    formatted("unset {}", names),
    formatted("eval '{}={}'", names, literals),
    formatted("{}={} true", names, literals),
    formatted("echo {}={} >/dev/null", names, literals),
)
statements = st.recursive(
    simple,
    lambda inner: st.one_of(
        formatted("{}; {}", inner, inner),
        formatted("{}  # was {}\n{}", inner, simple, inner),
        formatted("{}\n# python3 -m sglang.launch_server --old \\\n{}", inner, inner),
        formatted("{} {} {}", conditions, st.sampled_from(["&&", "||"]), simple),
        formatted("if {}; then {}; fi", conditions, inner),
        formatted("if {}\nthen\n{}\nelif {}; then {}; else {}; fi", conditions, inner, conditions, inner, inner),
        formatted('case "${}" in 1|2) {};; x*) {};; *) {};; esac', names, inner, inner, inner),
        formatted("for {} in 3 'u v'; do {}; done", names, inner),
        formatted("( {} )", inner),
        formatted('{}; f() {{ local A="$1"; {}; }}; f {}', inner, simple, literals),
    ),
    max_leaves=6,
)
separators = st.sampled_from([" ", " \\\n  ", " 2>/dev/null "])
launches = st.lists(formatted("{}{}", separators, words), max_size=4).map("".join)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@settings(max_examples=300, deadline=None, derandomize=True)
@given(statements, launches)
def test_the_arguments_are_those_that_bash_passes(before, arguments):
    script = f"{START}{before}\npython3 -m sglang.launch_server --model{arguments}\n"
    passed = subprocess.run(["bash", "-f", "-c", RECORDER + script], capture_output=True, text=True, check=True).stdout
    assert list(read_pasted(script).words) == passed.split("\0")[:-1], script


@pytest.mark.parametrize("change", ["let TP=8", "((TP *= 4))", "((++TP))", "if ((TP--)); then :; fi", "printf -v TP 8"])
def test_a_variable_that_changes_in_a_way_that_is_not_followed_is_unknown(change):
    script = f"TP=2; EP=2; ((EP == 1)); {change}; python3 -m sglang.launch_server --tp $TP --ep $EP"
    assert read_pasted(script).words == ("--tp", UNSET, "--ep", "2")
