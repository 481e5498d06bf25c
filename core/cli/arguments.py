"""Parses the arguments of `core serve`, `core plan` and `core tune` into an `Invocation`.

A flag on the command line overrides one in `--command`, which overrides `--config`, which overrides an environment
variable.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from core.cli.flags import translation
from core.cli.flags.parser import GRAPH_SIZES, FlagParser, GivenFlag
from core.cli.pasted import UNSET, Pasted, read_pasted
from core.errors import UsageError
from core.planning.explain.result import CommandExtras
from core.planning.inputs.files import read_text
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import flags_of_absent_plugins
from core.planning.settings import COMMAND_FLAGS, KEY_VARIABLES, PLAN_ONLY, Settings, flag, make_settings, setting_infos

_NOT_FOR_SERVE = PLAN_ONLY | {name for name, each in COMMAND_FLAGS.items() if not each.to_serve}


@dataclass(frozen=True, slots=True)
class Invocation:
    """A parsed `serve`, `plan` or `tune` command: the settings, how to show the report, and the API keys."""

    settings: Settings
    extras: CommandExtras
    json: bool
    explain: bool
    diff: str | None
    api_key: str | None = field(repr=False)
    admin_api_key: str | None = field(repr=False)
    peer: str | None = field(default=None, repr=False)
    """The launch line of the other worker of a prefill/decode pair."""
    workload: str | None = None
    search: bool = False
    targets: str | None = None
    prices: str | None = None
    chart: str | None = None


def read_invocation(
    words: Sequence[str],
    environment: Mapping[str, str],
    registry: Registry,
    *,
    to_serve: bool,
    inherited: Mapping[str, Any] | None = None,
) -> Invocation:
    """Merge the command line, `--command`, `--config` and the environment. Raises `UsageError` for a mistake.

    `inherited` has values for the settings that none of those give.
    """
    flags = FlagParser(registry)
    given = flags.read(words)
    _check_command(given, to_serve)
    pasted = Pasted((), {}, 0)
    notes: list[str] = []
    if (text := _last(given, "command")) is not None:
        pasted = read_pasted(read_text(text, "--command") if text == "-" else text)
        from_paste, notes = _read_pasted_flags(pasted, flags)
        given = from_paste + given
    if (path := _last(given, "config")) is not None:
        from core.cli.flags.config_file import read_config  # Only this needs PyYAML, which is slow to import.

        given = read_config(path, flags) + given
        _check_command(given, to_serve)

    defaults = translation.settings_from_variables({**environment, **pasted.variables})
    values = {**(inherited or {}), **defaults} | _values([each for each in given if not each.flag.of_plugin])
    if (sizes := values.pop(GRAPH_SIZES, None)) is not None:
        largest = values.setdefault("cuda_graph_max_bs", _largest(sizes))
        notes.append(f"--cuda-graph-bs is replaced by --cuda-graph-max-bs {largest}; core picks the smaller sizes")
    if not values.get("model_path"):
        raise UsageError("name a model, as a folder or a hub id")
    own = {name: values.pop(name, None) for name in COMMAND_FLAGS}
    of_plugins = _values([each for each in given if each.flag.of_plugin])
    in_order = [*registry.flags, *flags_of_absent_plugins(registry)]
    options = {name: of_plugins[name] for name in in_order if name in of_plugins}
    unsupported = list(translation.take_unsupported_values(values))
    settings = make_settings(values, options)
    problems, idle = translation.check_sglang_only_flags(given, settings)
    keys = {name: pasted.variables.get(it) if own[name] is None else own[name] for name, it in KEY_VARIABLES.items()}
    extras = CommandExtras(
        problems=(*problems, *unsupported),
        notes=(*notes, *idle, *translation.variable_notes(environment, pasted.variables, settings)),
        variables=translation.variables_to_keep(pasted.variables),
        spelt_out=frozenset(translation.settings_from_variables(environment)),
        keys=tuple(name for name, key in keys.items() if key is not None),
    )
    for name, key in keys.items():
        keys[name] = (
            usable_key(environment.get(KEY_VARIABLES[name]) if key is None else key, name) if to_serve else None
        )
    texts = {name: own[name] for name in ("diff", "peer", "workload", "targets", "prices", "chart")}
    return Invocation(
        settings, extras, bool(own["json"]), bool(own["explain"]), search=bool(own["search"]), **keys, **texts
    )


def help_parser(command: str, description: str, registry: Registry) -> argparse.ArgumentParser:
    """Build a parser that lists the flags of `serve`, `plan` or `tune`, for `--help` and the manual.

    It never parses.
    """
    parser = argparse.ArgumentParser(
        prog=f"core {command}",
        usage="%(prog)s MODEL [flags]",
        description=description,
        epilog="`core flags` lists how SGLang's other flags are treated.",
        conflict_handler="resolve",  # A plugin's flag, added last, replaces one of core's that has yielded to it.
    )
    hidden = frozenset() if command == "plan" else _NOT_FOR_SERVE

    def add(group: Any, name: str, aliases: Sequence[str], value: str | None, text: str) -> None:
        if name not in hidden:
            behaviour = {"metavar": value} if value else {"action": "store_true"}
            group.add_argument(flag(name), *aliases, help=text.replace("%", "%%"), **behaviour)

    for name, own in COMMAND_FLAGS.items():
        add(parser, name, (), own.value, own.help)
    group = parser.add_argument_group("settings")
    for name, info in setting_infos().items():
        shown = f" (default: {info.default})" if isinstance(info.default, str | int) and info.default else ""
        value = None if info.default is False else _choices(info.choices) if info.choices else "VALUE"
        add(group, name, info.help.aliases, value, info.help.text + shown)
    group = parser.add_argument_group("flags of plugins")
    for name, each in registry.flags.items():
        aliases = list(map(flag, each.aliases))
        add(
            group,
            name,
            aliases,
            _choices(each.choices) if each.choices else "VALUE",
            f"{each.help} (default: {each.default})",
        )
    return parser


def _choices(choices: Sequence[str]) -> str:
    return "{" + ",".join(choices) + "}"


def _check_command(given: Sequence[GivenFlag], to_serve: bool) -> None:
    if to_serve and (
        plan_only := sorted({each.flag.name for each in given if not each.flag.of_plugin} & _NOT_FOR_SERVE)
    ):
        raise UsageError("; ".join(f"only `core plan` takes {flag(name)}" for name in plan_only))


def _read_pasted_flags(pasted: Pasted, flags: FlagParser) -> tuple[list[GivenFlag], list[str]]:
    def is_a_value(before: str) -> bool:
        return before.startswith("--") and "=" not in before and flags.resolve(before).takes != "nothing"

    try:
        later = [word for before, word in pairwise(pasted.words) if word != UNSET or is_a_value(before)]
        words = [*pasted.words[:1], *later]
        notes = [f"--command holds {pasted.launches} launches, and this is the first"] if pasted.launches > 1 else []
        if len(words) < len(pasted.words):
            notes.append("--command uses a variable that it does not set, so any flags in that are not planned")
        return flags.read(words), notes
    except UsageError as error:
        raise UsageError(f"in --command, {error}".replace(repr(UNSET)[1:-1], "$...").replace(UNSET, "$...")) from None


def _last(given: Sequence[GivenFlag], name: str) -> str | None:
    value: str | None = _values([each for each in given if each.flag.name == name]).get(name)
    return value


def _values(given: Sequence[GivenFlag]) -> dict[str, Any]:
    """Collect the flags' values by name. The last value wins, except that repeatable settings accumulate."""
    values: dict[str, Any] = {}
    for each in given:
        name, info = each.flag.name, setting_infos().get(each.flag.name)
        if each.flag.sglang_only:
            continue
        if info and info.default == () and not each.flag.of_plugin:
            values[name] = values.get(name, ()) + each.values
        elif each.flag.takes == "nothing":
            values[name] = each.is_on
        else:
            values[name] = each.values[0] if each.flag.takes == "one" else each.values
    texts = {name: "".join(value) for name, value in values.items() if not isinstance(value, bool)}
    if unset := [flag(name) for name, text in texts.items() if UNSET in text and name not in KEY_VARIABLES]:
        raise UsageError(f"only a shell could fill in {', '.join(unset)} in --command; give the value after it")
    return values


def usable_key(key: str | None, name: str = "api_key") -> str | None:
    """Validate and strip an API key. An empty key is an error, so that an unset shell variable cannot disable auth."""
    source = f"{flag(name)} or {KEY_VARIABLES[name]}"
    if key is not None and not key.strip():
        raise UsageError(f"{source} is empty; to do without a key, leave it out")
    if key and not key.strip().isprintable():
        raise UsageError(f"{source} holds a line break or a control character, which HTTP forbids")
    return key and key.strip()


def _largest(sizes: Sequence[str]) -> int:
    if not (sizes and all(each.isdecimal() for each in sizes)):
        raise UsageError(f"--cuda-graph-bs takes batch sizes, such as 1 2 4, not {' '.join(sizes)!r}")
    return max(map(int, sizes))
