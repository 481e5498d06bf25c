"""The command line of `core serve` and `core plan`, generated from `Settings` and the plugins' flags."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args, get_origin

from core.errors import UsageError
from core.planning.providers import advice_for_flag
from core.planning.registry import Registry
from core.planning.settings import (
    PLAN_ONLY,
    SettingInfo,
    Settings,
    core_flags,
    flag,
    make_settings,
    setting_infos,
    suggestion,
)


def add_settings(parser: argparse.ArgumentParser, registry: Registry, *, to_serve: bool) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model-path")
    for name, info in setting_infos().items():
        if to_serve and name in PLAN_ONLY:
            # Declared all the same, or argparse would take --gpu as short for --gpu-id-step.
            unshown: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            parser.add_argument(flag(name), dest="plan_only", action="append", type=_always(flag(name)), **unshown)
        else:
            shown = f" (default: {info.default})" if isinstance(info.default, str | int) and info.default else ""
            parser.add_argument(
                flag(name),
                *info.help.aliases,
                dest=name,
                default=argparse.SUPPRESS,
                help=info.help.text + shown,
                **_behaviour(info),
            )
    group = parser.add_argument_group("flags of plugins")
    for name, each in registry.flags.items():
        help_text = f"{each.help} (default: {each.default})".replace("%", "%%")
        group.add_argument(
            *map(flag, [name, *each.aliases]), choices=each.choices, default=argparse.SUPPRESS, help=help_text
        )


def read_settings(arguments: argparse.Namespace, registry: Registry) -> Settings:
    given = vars(arguments)
    values = {name: given[name] for name in setting_infos() if name in given}
    model = arguments.positional_model
    if model and values.setdefault("model_path", model) != model:
        raise UsageError(f"two models are named: {model} and {values['model_path']}")
    if not values.get("model_path"):
        raise UsageError("name a model, as a folder or a hub id")
    return make_settings(values, {name: given[name] for name in registry.flags if name in given})


def reject_unknown(words: Sequence[str], registry: Registry) -> None:
    known = [*core_flags(), *registry.flag_spellings, "--json"]
    complaints = [
        f"this command does not take {name}"
        if name in known
        else f"there is no flag {name}{advice_for_flag(name, registry) or suggestion(name, known)}"
        for name in (word.partition("=")[0] for word in words if word.startswith("--"))
    ]
    if words:
        raise UsageError("; ".join(complaints) or f"cannot place the argument {words[0]!r}")


def _always(text: str) -> Callable[[str], str]:
    return lambda _: text


def _behaviour(info: SettingInfo) -> dict[str, Any]:
    if info.default is False:
        return {"action": "store_true"}
    if get_origin(bare := get_args(info.type)[0]) is Literal:
        return {"choices": get_args(bare)}
    return {"action": "append" if info.default == () else "store", "metavar": "VALUE"}
