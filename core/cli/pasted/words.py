"""Expands the words of a parsed shell script into arguments, as bash would."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from tree_sitter import Node

from core.cli.pasted.launch import AMBIGUOUS, UNKNOWN
from core.errors import UsageError

Variables = dict[str, tuple[str, ...]]
"""A script's variables. Each is held as an array, as in bash, and `@` holds the positional parameters."""

_BREAK, _QUOTED = "\ue002", "\ue003"
"""Markers inside an expanded word: where it splits into arguments, and that an empty argument is kept."""
_LONGEST_VALUE, _LONGEST_TRIMMED = 2**20, 1024
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\|\.\\")
_ESCAPED, _ESCAPED_IN_QUOTES = re.compile(r"\\\n|\\(.)"), re.compile(r'\\\n|\\(["\\$`])')
_ARITHMETIC: Mapping[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right),
    "%": lambda left, right: left - right * int(left / right),
}


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def is_known(text: str) -> bool:
    return UNKNOWN not in text and AMBIGUOUS not in text


def arguments(words: Iterable[Node], variables: Variables) -> list[str]:
    """Expand words into arguments. An unquoted variable may give several, or none."""
    fields = (field for word in words for field in _expand(word, variables, quoted=False).split(_BREAK))
    return [each.replace(_QUOTED, "") for each in fields if each]


def value(word: Node, variables: Variables) -> str:
    """Expand a word without splitting it, as the right side of an assignment is."""
    return _plain(_expand(word, variables, quoted=False, splits=False))


def _plain(expanded: str) -> str:
    return expanded.replace(_BREAK, " ").replace(_QUOTED, "")


def _expand(node: Node, variables: Variables, *, quoted: bool, splits: bool = True) -> str:
    text = text_of(node)
    match node.type:
        case "raw_string":
            return text if quoted else _QUOTED + text[1:-1]
        case "string":
            inside = _between(node, 1, -1, variables, quoted=True, splits=False)
            is_array = re.fullmatch(r'"\$(@|\{(@|\w+\[@\])\})"', text)  # An empty one leaves no argument.
            return inside if is_array else _QUOTED + inside
        case "concatenation" | "command_name":
            return text if _WINDOWS_PATH.match(text) else _between(node, 0, 0, variables, quoted=quoted, splits=splits)
        case "simple_expansion" | "expansion":
            return _parameter(node, variables, quoted=quoted, splits=splits)
        case "arithmetic_expansion":
            number = _number(node.named_children[0], variables) if node.named_children else None
            return UNKNOWN if number is None else str(number)
        case "ansi_c_string":
            return _QUOTED + text[2:-1].encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
        case "command_substitution" | "process_substitution" | "brace_expression":
            return UNKNOWN
    return text if _WINDOWS_PATH.match(text) else _literal(text, quoted)


def _literal(text: str, quoted: bool) -> str:
    return (_ESCAPED_IN_QUOTES if quoted else _ESCAPED).sub(lambda found: found[1] or "", text)


def _between(node: Node, start: int, stop: int, variables: Variables, *, quoted: bool, splits: bool) -> str:
    """Expand a node's bytes from `start`, up to `stop` from its end. The parser leaves some blanks out of children."""
    source, parts, end = node.text or b"", [], node.end_byte - node.start_byte + stop
    for child in node.named_children:
        own = child.text or b""
        first = child.start_byte - node.start_byte + len(own) - len(own.lstrip())
        if first >= start and child.type not in ("string_content", "word", "number", "regex"):
            parts += [
                _gap(source[start:first], quoted, splits),
                _expand(child, variables, quoted=quoted, splits=splits),
            ]
            start = child.end_byte - node.start_byte
    if len(joined := "".join([*parts, _gap(source[start:end], quoted, splits)])) > _LONGEST_VALUE:
        raise UsageError(f"--command makes a value of more than {_LONGEST_VALUE:,} characters")
    return joined


def _gap(source: bytes, quoted: bool, splits: bool) -> str:
    text = source.decode()
    return _literal(re.sub(r"(?<!\\)\s+", _BREAK, text) if splits and not quoted else text, quoted)


def _parameter(node: Node, variables: Variables, *, quoted: bool, splits: bool) -> str:
    """Expand `$NAME` or `${NAME...}`. A variable that the text does not set is unknown, unless it has a default."""
    name, sign = next(iter(node.named_children), None), node.child_by_field_name("operator")
    if name is None:
        return UNKNOWN
    found, kind = _elements(name, variables), text_of(sign) if sign else ""

    def filled(elements: Iterable[str]) -> str:
        if splits and not quoted:
            return re.sub(r"[ \t\n]+", _BREAK, " ".join(elements))
        return _BREAK.join(_QUOTED + each for each in elements)

    if sign is None:
        return UNKNOWN if found is None else filled(found)
    if sign.start_byte < name.start_byte:
        return UNKNOWN
    whole = " ".join(found or ())

    def operand(splits: bool) -> str:
        return _between(node, sign.end_byte - node.start_byte, -1, variables, quoted=quoted, splits=splits)

    if not is_known(whole):
        # Whether a command's output is empty cannot be known, and with `+` whole flags depend on it.
        return AMBIGUOUS * 2 if kind.endswith("+") else filled(found or ())
    is_set = bool(whole) if kind.startswith(":") else bool(found)
    match kind:
        case "-" | ":-":
            return filled(found or ()) if is_set else operand(splits)
        case "=" | ":=":
            if not is_set:
                found = variables[text_of(name)] = (_plain(operand(splits=False)),)
            return filled(found or ())
        case "+" | ":+":
            return operand(splits) if is_set else ""
        case "?" | ":?" if is_set:
            return filled(found or ())
        case "#" | "##" | "%" | "%%" if found is not None and is_known(pattern := _plain(operand(splits=False))):
            return filled(_trimmed(each, kind, pattern) for each in found)
    return UNKNOWN


def _elements(name: Node, variables: Variables) -> tuple[str, ...] | None:
    """Return the elements that a name selects, such as `A`, `A[@]` or `1`, or None if the variable is not set."""
    text, index = text_of(name), "0"
    if name.type == "subscript":
        text, index = map(text_of, name.named_children[:2])
    elif text in ("@", "*") or (text.isdecimal() and int(text)):
        text, index = "@", str(int(text) - 1) if text.isdecimal() else text
    if (held := variables.get(text)) is None or index == "@":
        return held
    if index == "*":
        return (" ".join(held),)
    return held[int(index) : int(index) + 1] if index.isdecimal() else (UNKNOWN,)


def _trimmed(text: str, kind: str, pattern: str) -> str:
    """Remove the shortest or, if `kind` is doubled, the longest prefix (`#`) or suffix (`%`) that matches."""
    if len(text) > _LONGEST_TRIMMED:
        return UNKNOWN
    lengths = range(len(text) + 1)
    for length in reversed(lengths) if len(kind) == 2 else lengths:
        cut = length if kind[0] == "#" else len(text) - length
        removed, kept = (text[:cut], text[cut:]) if kind[0] == "#" else (text[cut:], text[:cut])
        if fnmatchcase(removed, pattern):
            return kept
    return text


def _number(node: Node, variables: Variables) -> int | None:
    """Evaluate a sum or product of decimal integers, or return None for any other arithmetic."""
    if node.type == "parenthesized_expression":
        return _number(node.named_children[0], variables)
    if node.type == "binary_expression":
        left, right = (_number(each, variables) for each in (node.children[0], node.children[-1]))
        sign = text_of(node.children[1])
        if left is None or right is None or sign not in _ARITHMETIC or (sign in "/%" and not right):
            return None
        return _ARITHMETIC[sign](left, right)
    text = "".join(variables.get(text_of(node), ())[:1]) if node.type == "variable_name" else value(node, variables)
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else None
