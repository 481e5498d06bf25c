"""The commands that are about backends, not about a model."""

import argparse
from collections.abc import Callable

from core.cli.plugins import describe_plugins
from core.planning.registry import Registry


def add_backend_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    plugins = add_command("plugins", help="list the installed backends and what they offer")
    plugins.add_argument("--gpu", metavar="NAME", help="judge them for this kind of GPU instead of this host")
    plugins.set_defaults(run=_plugins)


def _plugins(arguments: argparse.Namespace, registry: Registry) -> int:
    print(describe_plugins(registry, arguments.gpu))
    return 0
