"""Parses shell scripts with tree-sitter, and corrects the few places where its grammar differs from bash."""

import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from core.cli.pasted.copying import readings
from core.errors import UsageError

_TEST = re.compile(r"(?m)((?:^|[;&|()!{]|\b(?:if|elif|then|else|do|while))[ \t]*)\[ (.*?) \](?=[\s;&|)]|$)")


def parse(text: str) -> list[Node]:
    """Parse a script, or raise `UsageError`. The parser's own recovery from errors could lose flags."""
    parser = Parser(Language(tree_sitter_bash.language()))
    for reading in readings(text):
        for spelling in (reading, _TEST.sub(r"\1[[ \2 ]]", reading)):
            if _is_whole(root := parser.parse(spelling.encode()).root_node):
                return root.children
    if any(re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", "", reading).count(quote) for quote in "'\""):
        raise UsageError("--command has a quotation mark that is never closed")
    if reading.count(")") > reading.count("(") and "case " not in reading:
        raise UsageError("--command has a closing parenthesis that nothing opened")
    raise UsageError("--command is not a shell script that can be read; paste the launch line itself")


def _is_whole(root: Node) -> bool:
    """Whether a script was parsed rightly. The parser may take all that lies between two `[ ... ]` for one test."""
    tests = descendants(root, "test_command")
    return not root.has_error and not any(each.children[1].type == "redirected_statement" for each in tests)


def words_after_redirections(command: Node) -> Iterator[Node]:
    """Yield the arguments that follow a redirection, as in `run > log --flag`. The parser takes them for more files."""
    node = command
    while node.parent and node.parent.type in ("list", "pipeline") and not node.next_named_sibling:
        node = node.parent
    if node.parent and node.parent.type == "redirected_statement":
        for redirection in node.parent.children_by_field_name("redirect"):
            yield from redirection.children_by_field_name("destination")[1:]


def descendants(node: Node, kind: str) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        if (each := waiting.pop()).type == kind:
            yield each
        waiting += each.named_children
