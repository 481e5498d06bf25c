"""The flags of every command, and the abbreviations that they allowed."""

import argparse
import re
from unittest.mock import patch

from tests.compat.signatures import literal
from tests.compat.support import core

MODEL_COMMANDS = ("serve", "plan", "tune")
_FLAG = re.compile(r"--[a-z][\w-]*")


def parser_of(command):
    """The parser behind a command's `--help`. The empty command is `core` itself."""
    with patch.object(argparse.ArgumentParser, "format_help", autospec=True, return_value="") as format_help:
        core(*command.split(), "--help")
    return format_help.call_args.args[0] if format_help.called else None


def describe_commands(commands=None):
    """By command and spelling. A positional argument goes by its place."""
    if commands is None:
        (chooser,) = (each for each in parser_of("")._actions if each.nargs == argparse.PARSER)
        commands = ["", *chooser.choices]
    described = {}
    for command in commands:
        parser = parser_of(command)
        if parser and parser.prog.split()[1:] == command.split():
            described[f"core {command}".strip()] = describe_parser(parser)
    return described


def describe_parser(parser):
    positional = [each for each in parser._actions if not each.option_strings]
    described = {"required": " ".join(_name(each, positional) for each in parser._actions if _is_required(each))}
    for action in parser._actions:
        # The commands that take a model use argparse only to print their help, which has the choices and defaults.
        listed = re.fullmatch(r"\{(.*)\}", action.metavar or "")
        shown = re.search(r"\(default: ([^%)]*)\)$", action.help or "")
        facts = {
            "values": str(1 if action.nargs is None else action.nargs),
            "default": shown[1] if shown and parser.prog.endswith(MODEL_COMMANDS) else literal(action.default),
            "choices": sorted(action.choices or (listed[1].split(",") if listed else ())),
            "same as": sorted(action.option_strings),
        }
        described |= dict.fromkeys(action.option_strings or [_name(action, positional)], facts)
    return described


def _name(action, positional):
    return action.option_strings[0] if action.option_strings else f"argument {positional.index(action) + 1}"


def _is_required(action):
    return action.required and action.nargs != "*"  # Some versions of argparse call that one required.


def sglang_flags():
    """Those that `core flags` lists and `--help` does not: with an effect, and without. Families are left out."""
    effective, _, foreign = core("flags").output.partition("## With an effect")[2].partition("## Refused")

    def listed(table):
        cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("|")]
        return {flag for cell in cells for flag in re.findall(rf"`({_FLAG.pattern})`", cell)}

    in_help = describe_commands(["plan"])["core plan"].keys()
    return {"unlisted": sorted(listed(effective) - in_help), "foreign": sorted(listed(foreign) - in_help)}


def abbreviations(flags, foreign=()):
    """Each prefix that was not ambiguous, with all the spellings of the flag that it meant.

    `flags` maps a spelling to all that mean the same. They win a tie against the `foreign` ones.
    """
    meanings = {spelling: (spelling,) for spelling in foreign} | {key: tuple(same) for key, same in flags.items()}
    found = {}
    for prefix in sorted({each[:end] for each in meanings for end in range(3, len(each))} - meanings.keys()):
        longer = [each for each in meanings if each.startswith(prefix)]
        longer = [each for each in longer if each in flags] or longer
        if len({meanings[each] for each in longer}) == 1:
            found[prefix] = tuple(dict.fromkeys([longer[0], *meanings[longer[0]]]))
    return found


def changed_abbreviations(run, prefixes):
    """The prefixes that `run(words)` tells from the flags that they meant.

    There are thousands, so it tries them all in one run, and halves a batch that differs.
    """
    in_full, abbreviated = run([same[0] for same in prefixes.values()]), run(list(prefixes))
    named = set(_FLAG.findall(in_full.errors))
    unnamed = [each for each in prefixes.items() if named.isdisjoint(each[1])]
    if abbreviated == in_full and (in_full.status != 2 or len(set(prefixes.values())) == 1):
        batches = []
    elif abbreviated == in_full and len(unnamed) < len(prefixes):
        batches = [unnamed]  # A usage error names the flags that lack a value, and hides what the others would do.
    elif len(pairs := list(prefixes.items())) > 1:
        batches = [pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]]
    else:
        ((prefix, same),), batches = pairs, []
        yield f"{prefix} no longer means {same[0]}: {abbreviated.errors.strip() or 'it has another effect'}"
    for batch in filter(None, batches):
        yield from changed_abbreviations(run, dict(batch))
