"""Validates the flags that can be checked without the model: parser names, plugins' flags and the chat template."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from core.chat.names import AUTO, NONE
from core.chat.template_file import read_template
from core.errors import UsageError
from core.planning.inputs.plugins.declarations import flag_objection
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import install_hint_for_flag
from core.planning.problems import Edit, Problem
from core.planning.settings import PRIORITY_SETTINGS, Settings, flag, given_settings, setting_infos
from core.planning.wording import suggestion

_PARSER_KINDS = {"tool_call_parser": "tool_call", "reasoning_parser": "reasoning"}


def flag_problems(settings: Settings, registry: Registry) -> Iterator[Problem]:
    """Yield a problem for each parser name, plugin flag or chat template that cannot be used."""
    for setting, kind in _PARSER_KINDS.items():
        formats = [each for each in registry.chat_formats if each.kind == kind]
        known = [AUTO, NONE, *sorted(each.name for each in formats)]
        if (name := getattr(settings, setting)) not in known and not any(name in each.aliases for each in formats):
            # A name that is merely close may be another model's format, so only another spelling is a fix.
            respelt = [Edit(setting, each) for each in known if _letters(each) == _letters(name)]
            yield Problem(_not_among(setting, name, known) + registry.unknown_flag_hint, (*respelt, Edit.drop(setting)))
    for name, value in settings.options.items():
        if name in registry.skipped_flags:
            message = f"{flag(name)} belongs to a plugin that did not load: {registry.skipped_flags[name]}"
            yield Problem(message, (Edit.drop_option(name),))
        elif name not in registry.flags:
            message = f"{flag(name)} belongs to a plugin that is absent{install_hint_for_flag(name)}"
            yield Problem(message, (Edit.drop_option(name),))
        elif objection := flag_objection(registry.flags[name], value):
            hint = suggestion(value, registry.flags[name].choices)
            yield Problem(f"{flag(name)} {value} is not supported{hint}; {objection}", (Edit.drop_option(name),))
    of_plugins = registry.flag_spellings
    for name in given_settings(settings, (name for name in setting_infos() if flag(name) in of_plugins)):
        # No command line could repeat this setting, so no fix may rely on it.
        yield Problem(f"core's own {flag(name)} cannot be set while a plugin has that flag", (Edit.drop(name),))
    if settings.chat_template and not _template_is_elsewhere(settings):
        try:
            read_template(settings.chat_template)
        except UsageError as error:
            yield Problem(str(error), (Edit.drop("chat_template"),))


def without_refused_options(settings: Settings, registry: Registry) -> Settings:
    """Remove the plugin flags whose values are invalid, which `flag_problems` has already reported.

    No offer is enabled under an invalid value, so negotiating with one would report a second, spurious problem.
    """
    flags = registry.flags
    options = {k: v for k, v in settings.options.items() if not (k in flags and flag_objection(flags[k], v))}
    return replace(settings, options=options)


def flag_notes(settings: Settings, registry: Registry) -> Iterator[str]:
    """Yield notes on names that yielded to a plugin, on flags without effect, and on an unchecked chat template."""
    yield from registry.yielded
    for name in () if settings.enable_priority_scheduling else given_settings(settings, PRIORITY_SETTINGS):
        yield f"{flag(name)} has no effect without --enable-priority-scheduling"
    if _template_is_elsewhere(settings):
        yield f"--chat-template {settings.chat_template} is not on this host, so it was not checked"


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _not_among(setting: str, value: str, known: Sequence[str]) -> str:
    return f"{flag(setting)} {value} is not supported{suggestion(value, known)}; it takes {', '.join(known)}"


def _template_is_elsewhere(settings: Settings) -> bool:
    """Whether `--chat-template` may be a file that exists only on the other host that is being planned for.

    A bare name, such as those of SGLang's built-in templates, would not be a file on that host either.
    """
    path = Path(settings.chat_template or "")
    is_path = path.suffix == ".jinja" or len(path.parts) > 1
    return bool(settings.gpu or settings.env_report) and is_path and not os.access(path, os.R_OK)
