"""Decides a script's `[ ... ]` and `[[ ... ]]` tests, where its own variables are enough."""

import operator
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from tree_sitter import Node

from core.cli.pasted.words import Variables, is_known, text_of, value

_COMPARISONS: Mapping[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_VARIABLE = re.compile(r'"?\$\{?(\w+)\}?"?')


def holds(node: Node, variables: Variables) -> bool | None:
    """Return whether a test holds, or None if that depends on the host, as whether a file exists does."""
    parts = node.children
    match node.type:
        case "test_command" | "parenthesized_expression":
            return holds(parts[1], variables) if len(parts) == 3 else None
        case "unary_expression":
            sign = text_of(parts[0])
            found = holds(parts[1], variables) if sign in ("!", "-n", "-z") else None
            return found if found is None or sign == "-n" else not found
        case "binary_expression":
            return _binary(node, variables)
    # Scripts test for emptiness to supply a default, which applies here as it does in `${NAME:-default}`.
    if (name := _VARIABLE.fullmatch(text_of(node))) and name[1] not in variables:
        return False
    return bool(text) if is_known(text := value(node, variables)) else None


def _binary(node: Node, variables: Variables) -> bool | None:
    first, sign, second = node.children[0], text_of(node.children[1]), node.children[-1]
    if sign in ("&&", "-a", "||", "-o"):
        decisive, sides = sign in ("||", "-o"), {holds(first, variables), holds(second, variables)}
        return decisive if decisive in sides else None if None in sides else not decisive
    # The parser binds `!` to the left operand, and bash to the whole comparison.
    if first.type.endswith("expression") or second.type.endswith("expression") or len(node.children) != 3:
        return None
    left, right = value(first, variables), value(second, variables)
    if not is_known(left + right) or (second.type in ("regex", "extglob_pattern") and "$" in right):
        return None
    if sign in ("=", "==", "!="):
        is_pattern = second.type in ("extglob_pattern", "regex", "word") and _is_in_double_brackets(node)
        return (fnmatchcase(left, right) if is_pattern else left == right) != (sign == "!=")
    if sign in _COMPARISONS and left.isdecimal() and right.isdecimal():
        return _COMPARISONS[sign](int(left), int(right))
    return None


def _is_in_double_brackets(node: Node) -> bool:
    while node.parent and node.type != "test_command":
        node = node.parent
    return text_of(node).startswith("[[")
