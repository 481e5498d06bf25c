"""The flags that are not settings, and how settings are spelt on a command line."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from core.planning.settings.fields import Settings, setting_infos


@dataclass(frozen=True, slots=True)
class CommandFlag:
    """A flag that is kept out of `Settings`, and so out of every report.

    Such a flag either holds a secret, or controls how the other flags are read or how the report is shown.
    """

    value: str | None
    """The placeholder for the flag's value in `--help`, or None for a switch."""
    help: str
    to_serve: bool = True
    """Whether `core serve` accepts the flag. `core plan` accepts them all."""


KEY_VARIABLE = "CORE_API_KEY"
ADMIN_KEY_VARIABLE = "CORE_ADMIN_API_KEY"
KEY_VARIABLES = {"api_key": KEY_VARIABLE, "admin_api_key": ADMIN_KEY_VARIABLE}
"""The flags that hold a key, each with the environment variable that can stand for it."""
COMMAND_FLAGS = {
    "api_key": CommandFlag("KEY", f"the bearer token that clients must send; `ps` does not show {KEY_VARIABLE}"),
    "admin_api_key": CommandFlag(
        "KEY", f"the key for routes that read a path or change the model; by default {ADMIN_KEY_VARIABLE}"
    ),
    "config": CommandFlag("FILE", "read flags from this YAML file"),
    "command": CommandFlag("TEXT", "read flags from a pasted SGLang launch line; - reads it from stdin", False),
    "peer": CommandFlag("TEXT", "check this worker against the launch line of its prefill or decode worker", False),
    "workload": CommandFlag(
        "SPEC",
        "estimate the speed under a load, such as concurrency=64,input=1024,output=1024; also rate, prefix and accept",
        False,
    ),
    "search": CommandFlag(None, "find the GPUs and flags that serve the rate of --workload most cheaply", False),
    "targets": CommandFlag("SPEC", "the latency that --search must meet: first_token_ms=N,per_token_ms=N", False),
    "prices": CommandFlag("SPEC", "the GPUs that --search may use, and their hourly prices: h100=2.5,h200=3.2", False),
    "chart": CommandFlag("FILE", "write the trade-off that --search found to this SVG file", False),
    "explain": CommandFlag(None, "show every candidate backend for every site, and why it lost"),
    "diff": CommandFlag("FILE", "show what has changed since this output of --json", False),
    "json": CommandFlag(None, "print the report as JSON", False),
}


def flag(name: str) -> str:
    """Spell a setting's name as a flag: `tp_size` becomes `--tp-size`."""
    return "--" + name.replace("_", "-")


def core_flags() -> list[str]:
    """List every spelling of core's own flags, aliases included."""
    settings = [each for name, info in setting_infos().items() for each in (flag(name), *info.help.aliases)]
    return [*settings, *map(flag, COMMAND_FLAGS)]


def to_arguments(settings: Settings, spelt_out: Collection[str] = ()) -> list[tuple[str, ...]]:
    """Return a command line that parses back to these settings, as one tuple of words for each flag.

    Settings at their defaults are omitted, unless they are named in `spelt_out`.
    """
    arguments: list[tuple[str, ...]] = []
    values = {name: getattr(settings, name) for name in setting_infos()}
    given = {name: v for name, v in values.items() if v != setting_infos()[name].default or name in spelt_out}
    for name, value in (given | settings.options).items():
        if value is True:
            arguments.append((flag(name),))
            continue
        for item in value if isinstance(value, tuple) else [value]:
            text = msgspec.json.encode(item).decode() if isinstance(item, dict) else str(item)
            arguments.append((f"{flag(name)}={text}",) if text.startswith("-") else (flag(name), text))
    return arguments
