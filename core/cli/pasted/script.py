"""Follows a shell script without running it, and collects its launch commands.

Where a condition cannot be decided, both branches are followed, and variables that end up different become ambiguous.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from tree_sitter import Node

from core.cli.pasted.conditions import holds
from core.cli.pasted.launch import AMBIGUOUS, LAUNCHER, UNKNOWN, Launch, launcher_end
from core.cli.pasted.parsing import descendants, parse, words_after_redirections
from core.cli.pasted.words import Variables, arguments, is_known, text_of, value
from core.errors import UsageError

State = Variables | None
"""The variables at some point of a script, or None if it never gets there."""
Outcome = tuple[State, State]
"""The state after a statement if it succeeded, and if it failed."""

_MOST_STEPS, _DEEPEST, _MOST_VARIABLES = 5_000, 64, 500
_ASSIGNMENT = re.compile(r"(?s)(?:--env=)?([A-Za-z_]\w*)=(.*)")
_CHANGED_BY_ARITHMETIC = re.compile(r"(\w+)\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")


class Script:
    """Interprets shell statements. `launches` holds the launch commands that it has reached."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._functions: dict[str, Node] = {}
        self._locals: list[set[str]] = []
        self._steps = self._depth = 0

    def read(self, text: str, variables: Variables) -> None:
        """Follow a whole script, which starts with a copy of `variables`."""
        self._sequence(parse(text), variables)

    def command(self, words: Sequence[str], variables: Variables) -> None:
        """Look for a launch in one command, also behind wrappers such as `nohup`, `docker run`, `ssh` or `bash -c`."""
        end = launcher_end(words)
        wrapped = next((index for index, word in enumerate(words[:end]) if _is_a_script(word)), None)
        before = words[: end if wrapped is None else wrapped]
        variables = variables | {found[1]: (found[2],) for each in before if (found := _ASSIGNMENT.fullmatch(each))}
        if wrapped is not None:
            given = {"@": tuple(words[wrapped + 2 :])} if words[wrapped + 1 :] else {}  # The first is `$0`.
            self.read(re.sub(r"^--\w+=", "", words[wrapped]), variables | given)
        elif end is not None:
            scalars = {name: each[0] for name, each in variables.items() if len(each) == 1 and name != "@"}
            self.launches.append(Launch(tuple(words[end:]), scalars))

    def _sequence(self, statements: Iterable[Node], state: State) -> Outcome:
        outcome: Outcome = state, None
        for statement in (each for each in statements if each.is_named and each.type != "comment"):
            if (state := _merged(*outcome)) is None:
                break
            outcome = self._run(statement, dict(state))
            if outcome == (None, None) and statement.parent and statement.parent.type == "program":
                outcome = state, None  # It exits for want of an argument or a variable, which its user would supply.
        return outcome

    def _run(self, node: Node, state: State) -> Outcome:
        if state is None:
            return None, None
        self._steps, self._depth = self._steps + 1, self._depth + 1
        if self._steps > _MOST_STEPS or self._depth > _DEEPEST or len(state) > _MOST_VARIABLES:
            raise UsageError("--command is too long or too deeply nested to follow; paste the launch line itself")
        outcome = self._statement(node, dict(state))
        self._depth -= 1
        return outcome

    def _statement(self, node: Node, state: Variables) -> Outcome:
        children = node.named_children
        if node.children and node.children[0].type == "((":
            return (state := _after_arithmetic(text_of(node), state)), state
        match node.type:
            case "command":
                return self._command(node, state)
            case "variable_assignment" | "variable_assignments" | "declaration_command":
                self._declare(node, state)
                return state, state if "$(" in text_of(node) else None
            case "unset_command":
                return state | dict.fromkeys(map(text_of, children), ()), None
            case "test_command":
                found = holds(node, state)
                return None if found is False else state, None if found else state
            case "negated_command":
                succeeded, failed = self._run(children[0], state)
                return failed, succeeded
            case "list":
                succeeded, failed = self._run(children[0], state)
                if any(each.type == "&&" for each in node.children):
                    succeeded, later = self._run(children[-1], succeeded)
                    return succeeded, _merged(failed, later)
                later, failed = self._run(children[-1], failed)
                return _merged(succeeded, later), failed
            case "redirected_statement":
                for body in descendants(node, "heredoc_body"):
                    if LAUNCHER.search(text_of(body)):
                        self.read(text_of(body), state)
                return self._run(children[0], state)
            case "compound_statement" | "do_group" | "else_clause":
                return self._sequence(children, state)
            case "subshell":
                self._sequence(children, state)
            case "pipeline":
                for each in children:
                    self._run(each, state)
            case "if_statement":
                return self._if(node, state)
            case "case_statement":
                return self._case(children[0], [each for each in children if each.type == "case_item"], state)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                return self._loop(node, state)
            case "function_definition":
                self._functions[text_of(children[0])] = children[1]
        return state, state

    def _command(self, node: Node, state: Variables) -> Outcome:
        assignments = [each for each in node.named_children if each.type == "variable_assignment"]
        typed = [each for each in node.named_children if each not in assignments and "redirect" not in each.type]
        words, own = arguments([*typed, *words_after_redirections(node)], state), dict(state)
        for each in assignments:
            self._declare(each, own)
        match words:
            case ["exit" | "return", *_]:
                return None, None
            case ["printf", "-v", name, *_] | ["getopts", _, name, *_]:
                state[name] = (UNKNOWN,)
            case ["let", *expressions]:
                state = _after_arithmetic(" ".join(expressions), state)
            case [":" | "true" | "echo" | "printf", *_]:
                return state, None
            case ["false", *_]:
                return None, state
            case ["read" | "mapfile" | "readarray", *names]:
                state |= dict.fromkeys(filter(str.isidentifier, names), (UNKNOWN,))
            case ["shift", *count] if "@" in state:
                state["@"] = state["@"][int(count[0]) if count and count[0].isdecimal() else 1 :]
            case ["set", "--", *given]:
                state["@"] = tuple(given)
            case ["set", setting] if found := _ASSIGNMENT.fullmatch(setting):  # That of Windows' cmd.
                state[found[1]] = (found[2],)
            case ["eval", *script]:
                after = _merged(*self._sequence(parse(" ".join(script)), own)) or own
                state |= {name: each for name, each in after.items() if each != own.get(name)}
            case [name, *given] if name in self._functions:
                return self._call(self._functions[name], own | {"@": tuple(given)}, state)
            case _:
                self.command(words, own)
        return state, state

    def _call(self, body: Node, inside: Variables, outside: Variables) -> Outcome:
        self._locals.append({"@"})
        after, local = _merged(*self._run(body, inside)) or inside, self._locals.pop()
        state = {name: each for name, each in after.items() if name not in local}
        state |= {name: each for name, each in outside.items() if name in local}
        return state, state

    def _declare(self, node: Node, state: Variables) -> None:
        """Apply the assignments of a statement, which may begin with `export`, `local` or the like."""
        for each in [node] if node.type == "variable_assignment" else node.named_children:
            name, right = each.child_by_field_name("name"), each.child_by_field_name("value")
            if each.type != "variable_assignment" or name is None:
                if found := _ASSIGNMENT.fullmatch(value(each, state)):
                    state[found[1]] = (found[2],)
                continue
            key = text_of(name).partition("[")[0]
            if self._locals and node.children[0].type == "local":
                self._locals[-1].add(key)
            held = state.get(key, ()) if each.children[1].type == "+=" else ()
            if name.type == "subscript":
                state[key] = (AMBIGUOUS * 2,)
            elif right and right.type == "array":
                state[key] = (*held, *arguments((e for e in right.named_children if e.type != "comment"), state))
            else:
                state[key] = ("".join(held[:1]) + (value(right, state) if right else ""), *held[1:])

    def _if(self, node: Node, state: State) -> Outcome:
        ends: list[State] = []
        for clause in [node, *(each for each in node.children if each.type in ("elif_clause", "else_clause"))]:
            own = [each for each in clause.children if not each.type.endswith("_clause")]
            condition = [] if clause.type == "else_clause" else list(takewhile(lambda each: each.type != "then", own))
            taken, state = self._sequence(condition, state)
            ends += self._sequence(own[len(condition) :], taken)
        return (merged := _merged(state, *ends)), merged

    def _case(self, word: Node, items: Sequence[Node], state: Variables) -> Outcome:
        subject, ends = value(word, state), list[State]()
        for item in items:
            nodes = item.children_by_field_name("value")
            patterns = [value(each, state) for each in nodes]
            is_decided = patterns == ["*"] or is_known("".join([subject, *patterns]))
            if not is_decided or any(fnmatchcase(subject, each) for each in patterns):
                ends += self._sequence([each for each in item.children if each not in nodes], state)
                if is_decided:
                    return (merged := _merged(*ends)), merged
        return (merged := _merged(state, *ends)), merged

    def _loop(self, node: Node, start: Variables) -> Outcome:
        """Unroll a `for` loop over known words. Whatever any other loop changes becomes ambiguous."""
        body, name = node.named_children[-1], node.child_by_field_name("variable")
        values = arguments(node.children_by_field_name("value"), start)
        jumps = any(text_of(each) in ("break", "continue") for each in descendants(body, "command_name"))
        state: State = start
        if name and values and is_known("".join(values)) and not jumps and not any("*" in each for each in values):
            for each in values:
                state = _merged(*self._run(body, state and state | {text_of(name): (each,)}))
        else:
            state = _merged(start, *self._run(body, start | ({text_of(name): (UNKNOWN,)} if name else {})))
        return state, state


def _is_a_script(word: str) -> bool:
    return any(each.isspace() for each in word) and bool(LAUNCHER.search(word))


def _after_arithmetic(expressions: str, state: Variables) -> Variables:
    """Forget the variables that `let` or `((...))` assigns to, so that a flag which uses one is refused."""
    return state | {first or second: (UNKNOWN,) for first, second in _CHANGED_BY_ARITHMETIC.findall(expressions)}


def _merged(*states: State) -> State:
    """Join the states in which several branches end."""
    if not (reached := [each for each in states if each is not None]):
        return None
    if all(each == reached[0] for each in reached):
        return reached[0]
    merged: Variables = {}
    for name in dict.fromkeys(name for each in reached for name in each):
        first, *others = dict.fromkeys(each.get(name, ()) for each in reached)
        text = " ".join(element for each in (first, *others) for element in each)
        merged[name] = (AMBIGUOUS * (1 + ("--" in text or AMBIGUOUS * 2 in text)),) if others else first
    return merged
