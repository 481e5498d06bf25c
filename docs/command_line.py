"""Writes the command-line reference from the parsers behind `--help`.

It reads their actions, because argparse formats the same help differently in each version of Python.
"""

from argparse import Action, ArgumentParser, _SubParsersAction
from collections.abc import Iterable, Iterator

from core.cli.arguments import help_parser
from core.cli.main import MODEL_COMMANDS, command_parser
from core.planning.inputs.plugins.registry import discover
from docs.tables import table


def page() -> Iterator[str]:
    yield "# Command line\n"
    yield "This page lists the same flags as `core COMMAND --help`. Plugins can add flags, which their READMEs"
    yield "describe. [SGLang's flags](sglang-flags.md) says how core treats the flags that it does not implement."
    registry = discover()
    of_plugins = set(registry.flags)
    (commands,) = (each for each in command_parser()._actions if isinstance(each, _SubParsersAction))
    serve = _flags(help_parser("serve", "", registry), of_plugins)
    for command in commands._get_subactions():
        name, summary = command.dest, command.help or ""
        yield f"\n## `core {name}`\n\n{summary[0].upper()}{summary[1:]}."
        if name == "serve":
            yield "The model, a folder or a hub id, can also be given as the first argument: `core serve MODEL`."
            flags = serve
        elif name in MODEL_COMMANDS:
            shared = {each.dest for each in serve}
            flags = _flags(help_parser(name, "", registry), of_plugins | shared)
            yield f"It takes the flags of `core serve`{', and also these' if flags else ''}."
        else:
            flags = _flags(commands.choices[name], set())
        if flags:
            yield ""
            yield from table(["Argument", "Meaning"], map(_row, flags))


def _flags(parser: ArgumentParser, without: set[str]) -> list[Action]:
    return [each for each in parser._actions if each.dest not in {"help", *without}]


def _row(action: Action) -> list[str]:
    value = str(action.metavar or action.dest.upper())
    choices = value[1:-1].split(",") if value.startswith("{") else action.choices
    if not action.option_strings:
        names = [value]
    elif action.nargs == 0 or choices:
        names = list(action.option_strings)
    else:
        names = [f"{action.option_strings[0]} {value}", *action.option_strings[1:]]
    meaning = [(action.help or "") % vars(action), f"one of {_code(choices)}" if choices else ""]
    return [_code(names), "; ".join(filter(None, meaning))]


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)
